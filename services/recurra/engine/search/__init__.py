"""Choosing the next token: beam search and sampling."""
