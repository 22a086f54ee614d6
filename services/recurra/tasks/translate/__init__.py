"""Text to text: an encoder, and a decoder under beam search."""
