# A free run from the inputs alone, for a system of a few states, such as the cascaded tanks.
simulate: true
hidden: 8
method: full
epochs: 100
patience: 100
keep_best: false
learning_rate: 0.02
optimizer: adamw
