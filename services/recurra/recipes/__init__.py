"""The training settings that several tasks share."""
