"""Audio for `recurra stream`: a file at speaking pace, or whatever a recorder pipes in."""

import time
from collections.abc import Iterable, Iterator

from recurra.core.errors import BadInput
from recurra.core.recording import Recording, piped
from recurra.io.files import open_bytes
from recurra.kinds.audio import Audio, AudioFormat

_CHUNK_S = 0.1


def audio_chunks(
    file: str, raw: AudioFormat | None, paced: bool
) -> tuple[AudioFormat, Iterator[bytes]]:
    """Return a file's audio format and chunks. `raw` is the format of a file with no header."""
    if raw:
        form, blocks = raw.checked(), _as_they_come(file)
    else:
        form, blocks = _decoded(None if file == "-" else Audio.read(file))
    return form, _at_speaking_pace(blocks, form) if paced and file != "-" else blocks


def _decoded(audio: Audio | None) -> tuple[AudioFormat, Iterator[bytes]]:
    """Decode a file that has a header, or standard input if `audio` is None."""
    try:
        if audio is None:
            return piped()
        recording = Recording(audio)
    except BadInput as error:
        raise BadInput(f"{error}; for raw samples give --rate") from None
    return recording.format, recording.blocks()


def _as_they_come(file: str) -> Iterator[bytes]:
    with open_bytes(file) as source:
        yield from iter(lambda: source.read(1 << 16), b"")


def _at_speaking_pace(blocks: Iterable[bytes], form: AudioFormat) -> Iterator[bytes]:
    """Yield audio in short chunks, each when it would have been spoken."""
    bytes_per_s, due = form.rate * form.frame_bytes, time.monotonic()
    size = int(bytes_per_s * _CHUNK_S)
    for block in blocks:
        for start in range(0, len(block), size):
            chunk = block[start : start + size]
            due += len(chunk) / bytes_per_s
            time.sleep(max(0, due - time.monotonic()))
            yield chunk
