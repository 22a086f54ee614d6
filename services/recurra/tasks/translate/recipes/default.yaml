# An attending LSTM translator. Every key has its default.
