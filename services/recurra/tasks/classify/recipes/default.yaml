# Bidirectional, with the maximum over time: the most accurate. Every key has its default.
