# The starter en-pos. It is for UD English EWT, whose credit it carries.
hidden: 96
epochs: 45
patience: 45
weight_decay: 0.12
dropout: 0.15
rare_count: 4
helper_columns: xpos deprel
neighbour_loss: 0.3
max_features: 17000
half_weights: true
keep_weights: false
credit: >-
  Trained on UD English EWT, annotated by Natalia Silveira, Timothy Dozat, Sebastian Schuster,
  Miriam Connor, Marie-Catherine de Marneffe, Nathan Schneider, Christopher Manning and others.
  Its text is from the LDC English Web Treebank.
license: CC-BY-SA-4.0
