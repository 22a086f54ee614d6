"""Image input: the bytes of an image file."""

from collections.abc import Mapping
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_IMAGE_BYTES
from recurra.core.recording import Allowance
from recurra.io.files import read_bytes
from recurra.kinds.base import BYTES_PER_SIZE, InputKind


class Image(NamedTuple):
    """The bytes of a JPEG, PNG or WebP file."""

    data: bytes
    name: str = ""  # for error messages; it is never sent

    @classmethod
    def read(cls, source: object) -> "Image":
        """Read the image at a path or URL."""
        return cls(read_bytes(str(source), MAX_IMAGE_BYTES), str(source))


class _ImageKind(InputKind):
    """A chunk is any piece of a file, and a flush ends the file."""

    def request_size(self, data: Image) -> int:
        return 1 + len(data.data) // BYTES_PER_SIZE

    def prepare(self, data: Image, allowance: Allowance) -> bytes:
        if not data.data:
            raise BadInput("the image is empty")
        return data.data

    def from_body(self, body: bytes, dtypes: Mapping[str, str]) -> Image:
        return Image(body)


IMAGE = _ImageKind("image", "an image")
