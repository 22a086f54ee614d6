"""The base classes that tasks' serving builds on."""
