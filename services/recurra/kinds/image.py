"""An image as callers give it."""

from typing import NamedTuple

from recurra.core.limits import MAX_IMAGE_BYTES
from recurra.io.files import read_bytes
from recurra.kinds.base import InputKind


class Image(NamedTuple):
    """The bytes of a JPEG, PNG or WebP file."""

    data: bytes
    name: str = ""  # for messages; it is never sent

    @classmethod
    def read(cls, source: object) -> "Image":
        """The image at a path or URL."""
        return cls(read_bytes(str(source), MAX_IMAGE_BYTES), str(source))


IMAGE = InputKind("image")
