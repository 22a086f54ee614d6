# One-way: a running verdict after every word, at no extra cost.
bidirectional: false
hidden: 192
