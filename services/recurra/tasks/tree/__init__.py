"""Labelling the root and every node of a bracketed tree, with a recursive network."""
