"""Reading users' files: bytes and text from any source, tables, cells and word vectors."""
