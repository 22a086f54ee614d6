"""A label for every word: parts of speech, entity tags, capitals and punctuation."""
