"""The captioner's settings. `docs/captions.md` explains each."""

from pathlib import Path
from typing import Any

from pydantic import Field

from recurra.recipes.text import DecoderRecipe

VISION_FILE = "vision.onnx"


class CaptionRecipe(DecoderRecipe):
    """The recipe of the `caption` task."""

    image_column: str = ""
    caption_column: str = ""
    image_folder: str = ""
    max_sentence_pieces: int = Field(64, ge=8, le=512)

    encoder: str = Field("facebook/dinov2-small", min_length=1)
    image_size: int = Field(224, ge=32, le=1024)
    grid: int = Field(4, ge=1, le=16)
    decoder_layers: int = Field(1, ge=1, le=16)

    epochs: int = Field(12, ge=1)
    batch_captions: int = Field(100, ge=1)
    beam: int = Field(3, ge=1, le=16)

    def stored(self) -> dict[str, Any]:
        folder = Path(self.encoder)
        encoder = folder.resolve().name if folder.is_dir() else self.encoder
        return super().stored() | {"encoder": encoder, "image_folder": ""}
