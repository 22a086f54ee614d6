# DINOv2-small and an LSTM with attention. Every key has its default.
