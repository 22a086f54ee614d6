"""What every other package builds on: errors, limits and audio decoding."""
