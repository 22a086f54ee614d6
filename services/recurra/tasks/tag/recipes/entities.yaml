# For names that training never shows: rare words are hidden more often, so context has to tell.
patience: 20
rare_count: 20
dropout: 0.3
neighbour_loss: 0.2
outside_weight: 0.3
