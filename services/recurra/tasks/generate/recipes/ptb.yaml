# Words, for a million of them that are already tokenised, such as the Penn Treebank's.
units: words
min_count: 1
hidden: 384
dropout: 0.3
token_dropout: 0.05
weight_decay: 0.2
epochs: 16
