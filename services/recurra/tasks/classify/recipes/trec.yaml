# For a few thousand short texts, such as TREC's questions. So small a dev set cannot choose an epoch.
hidden: 256
epochs: 20
patience: 20
adversarial: 1
dropout: 0.1
feature_dropout: 0.05
dev_fraction: 0.05
keep_best: false
int8_max_loss: 0.5
