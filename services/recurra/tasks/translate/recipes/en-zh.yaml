# The starter en-zh. It is for Tatoeba's English-Chinese pairs, whose credit it carries.
target_characters: true
epochs: 32
patience: 32
batch_tokens: 1600
learning_rate: 0.004
weight_decay: 0.1
half_weights: true
keep_weights: false
credit: >-
  Trained on sentences from Tatoeba (tatoeba.org), written and translated by its contributors and
  paired by Charles Kelly of ManyThings. The Chinese was converted to simplified script.
license: CC-BY-2.0-FR
