"""Speech recognition: audio in, words with their times and probability out."""
