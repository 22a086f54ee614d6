# Subwords, which suit any language and never meet an unknown word. Every key has its default.
