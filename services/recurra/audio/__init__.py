"""Audio processing: samples, resampling, features and search."""
