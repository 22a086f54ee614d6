"""Metrics, which compare a model's predictions with the references."""
