"""Loaded models: joins store, task and engine, for the service and for use in-process."""
