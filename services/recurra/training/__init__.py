"""Training any task: from a user's files to a published model."""
