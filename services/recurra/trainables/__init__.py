"""The PyTorch base classes that tasks' training builds on."""
