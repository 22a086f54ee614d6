"""From a user's files to a published model, for any task."""
