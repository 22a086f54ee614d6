"""The patterns in which a batch runs through a graph."""
