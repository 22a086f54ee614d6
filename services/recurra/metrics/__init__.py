"""Scores that compare a model's answers with the right ones."""
