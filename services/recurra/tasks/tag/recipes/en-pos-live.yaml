# The starter en-pos-live. It is for UD English EWT, whose credit it carries.
bidirectional: false
lookahead: 1
hidden: 192
epochs: 40
patience: 40
helper_columns: xpos deprel
neighbour_loss: 0.2
max_features: 13000
half_weights: true
keep_weights: false
credit: >-
  Trained on UD English EWT, annotated by Natalia Silveira, Timothy Dozat, Sebastian Schuster,
  Miriam Connor, Marie-Catherine de Marneffe, Nathan Schneider, Christopher Manning and others.
  Its text is from the LDC English Web Treebank.
license: CC-BY-SA-4.0
