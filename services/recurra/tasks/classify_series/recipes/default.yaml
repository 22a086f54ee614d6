# One-way, so that a stream gets a running verdict. Every key has its default.
