"""The kinds of input that models take and of result that they give."""
