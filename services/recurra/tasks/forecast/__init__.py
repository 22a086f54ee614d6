"""Forecasts and simulation of measurements in time."""
