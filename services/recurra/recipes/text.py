"""The recipe settings that the text tasks share: embeddings, word features and decoders."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_BEAM
from recurra.io.vectors import width_of
from recurra.recipes.base import BoundedCell, Recipe

_MAX_WIDTH = 4096


class TextRecipe(Recipe):
    """The embedding settings of a text model. `docs/training.md` explains each."""

    default_embedding: ClassVar[int] = 64

    embedding: int = Field(0, ge=0, le=_MAX_WIDTH)  # 0 until the vectors' file has been read
    one_hot: bool = False
    vectors: str = ""
    freeze_vectors: bool = False

    @model_validator(mode="before")
    @classmethod
    def _fill_default_embedding(cls, values: dict[str, Any]) -> dict[str, Any]:
        if _vector_files(values) or values.get("embedding", 0) not in (0, "0"):
            return values
        return values | {"embedding": cls.default_embedding}

    @model_validator(mode="after")
    def _check_vector_settings(self) -> Self:
        if self.files and self.one_hot:
            raise ValueError("give one_hot or vectors, not both")
        if self.freeze_vectors and not self.files:
            raise ValueError("freeze_vectors needs vectors")
        return self

    @property
    def files(self) -> dict[str, str]:
        return _vector_files(dict(self))

    def resolved(self) -> Self:
        embedding = self.embedding
        for source in self.files.values():
            width = width_of(source)
            if width > _MAX_WIDTH:
                raise BadInput(f"{source} has vectors {width:,} wide; the limit is {_MAX_WIDTH:,}")
            if width != (embedding := embedding or width):
                raise BadInput(
                    f"{source} has vectors {width} wide, and the embedding is {embedding} wide; "
                    f"add --set embedding={width}, or give other vectors"
                )
        return self.model_copy(update={"embedding": embedding})


class WordRecipe(TextRecipe):
    """The settings of a model that embeds each word as the sum of its features."""

    max_features: int = Field(50_000, ge=1)
    min_count: int = Field(2, ge=1)
    subwords: bool = True
    feature_dropout: float = Field(0.1, ge=0, lt=1)
    rare_count: float = Field(3.0, ge=0)


class DecoderRecipe(TextRecipe):
    """The settings of a model that uses beam search. `docs/translation.md` explains each."""

    default_embedding: ClassVar[int] = 256

    target_pieces: int = Field(4000, ge=300, le=200_000)
    target_characters: bool = False
    max_sentence_pieces: int = Field(128, ge=8, le=512)

    cell: BoundedCell = "lstm"
    hidden: int = Field(256, ge=2, le=4096)
    decoder_layers: int = Field(2, ge=1, le=16)
    attention: bool = True
    heads: int = Field(4, ge=1)
    tied_embeddings: bool = True

    dropout: float = Field(0.25, ge=0, lt=1)
    piece_dropout: float = Field(0.05, ge=0, lt=1)
    label_smoothing: float = Field(0.1, ge=0, lt=1)

    beam: int = Field(5, ge=1, le=MAX_BEAM)
    length_penalty: float = Field(1.0, ge=0, le=4)
    int8_max_loss: float = Field(0.3, ge=0)

    @model_validator(mode="after")
    def _check_hidden_size(self) -> Self:
        if self.hidden % 2 or self.hidden % self.heads:
            raise ValueError("hidden must be even, and a multiple of heads")
        return self


def _vector_files(values: dict[str, Any]) -> dict[str, str]:
    """Return the pretrained word vector files that a recipe names, by key."""
    return {key: values[key] for key in ("vectors", "target_vectors") if values.get(key)}
