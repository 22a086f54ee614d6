# Bidirectional: the most accurate. Every other key has its default.
