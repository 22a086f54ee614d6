"""The systems that Recurra is compared with, and the scripts that run in their environments."""
