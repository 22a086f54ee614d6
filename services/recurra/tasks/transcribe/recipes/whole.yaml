# Bidirectional: for whole recordings.
bidirectional: true
hidden: 256
lookahead: 4
