"""Language models: they score text, and write on from a prompt."""
