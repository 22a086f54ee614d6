# For some 30,000 pairs, such as Multi30k. About 40 minutes on one core.
epochs: 34
patience: 34
learning_rate: 0.004
weight_decay: 0.1
dropout: 0.3
length_penalty: 1.6
