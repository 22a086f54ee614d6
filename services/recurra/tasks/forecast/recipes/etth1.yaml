# Four days ahead from two weeks of hourly rows, on the usual 12, 4 and 4 months of ETTh1.
split: 8640,2880,2880
horizon: 96
lookback: 336
segment: 48
hidden: 128
dropout: 0.1
loss: l1
batch_size: 64
epochs: 8
optimizer: adamw
learning_rate: 0.001
