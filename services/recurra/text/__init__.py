"""Text processing that several tasks share."""
