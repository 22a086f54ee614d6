# A Tree-LSTM. Every key has its default.
