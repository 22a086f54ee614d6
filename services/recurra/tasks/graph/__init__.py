"""A graph's class or value, or its nodes' classes, by passing messages."""
