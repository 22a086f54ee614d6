"""Language models, which score text and continue a prompt."""
