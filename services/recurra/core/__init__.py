"""What client and server share, in plain Python: errors, limits, chunks, results, files."""
