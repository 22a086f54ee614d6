# One-way: each label is final one word after its own.
bidirectional: false
lookahead: 1
hidden: 192
