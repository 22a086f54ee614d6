# A character at a time.
units: characters
embedding: 64
bptt: 64
batch_tokens: 4096
dropout: 0.1
token_dropout: 0
epochs: 10
max_tokens: 400
