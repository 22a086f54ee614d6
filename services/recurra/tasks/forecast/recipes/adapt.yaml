# A small simple RNN that goes on learning from each stream.
cell: rnn
hidden: 12
adapt: true
