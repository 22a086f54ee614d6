# What to predict, and from which attributes, is found in the file. Every key has its default.
