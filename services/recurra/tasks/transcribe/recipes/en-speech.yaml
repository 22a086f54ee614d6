# The starter en-speech. It is for AN4 and the Free Spoken Digit Dataset, whose credit it carries.
epochs: 170
patience: 170
keep_best: false
half_weights: true
keep_weights: false
credit: >-
  Trained on AN4 (Copyright 1991-2005 Carnegie Mellon University), recorded by Alex Acero and
  others, and on the Free Spoken Digit Dataset, by Zohar Jackson and its other speakers and
  contributors.
license: CC-BY-SA-4.0
