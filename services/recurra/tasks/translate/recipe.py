"""The translator's settings. `docs/translation.md` explains each."""

from pydantic import Field

from recurra.recipes.text import DecoderRecipe

SOURCE_VOCABULARY_FILE = "source.spm"


class TranslateRecipe(DecoderRecipe):
    """The recipe of the `translate` task."""

    source_column: str = ""
    target_column: str = ""
    source_pieces: int = Field(4000, ge=300, le=200_000)
    target_vectors: str = ""  # a file of pretrained embeddings for the target side
    encoder_layers: int = Field(2, ge=1, le=16)

    batch_tokens: int = Field(2000, ge=1)
    # Subword regularisation: the probability that training splits a subword in two.
    piece_splitting: float = Field(0.05, ge=0, lt=1)
