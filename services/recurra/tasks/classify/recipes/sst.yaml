# For the labelled phrases of the Stanford Sentiment Treebank, which repeat each word many times.
epochs: 4
batch_tokens: 2000
