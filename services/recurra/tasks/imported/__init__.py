"""Models made elsewhere, which are served as tensors in and out."""
