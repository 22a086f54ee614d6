"""Captions for images: a frozen pretrained encoder, and the translator's decoder."""
