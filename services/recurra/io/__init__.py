"""Reading users' files: bytes and text from any source, tables, numbers, times and word vectors."""
