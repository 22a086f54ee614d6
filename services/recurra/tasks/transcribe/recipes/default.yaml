# One-way: it streams. Every key has its default.
