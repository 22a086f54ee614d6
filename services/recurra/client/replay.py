"""What a client keeps so that a stream can go on at another server."""

from recurra.core.chunks import Chunk, after, cost

_LONGEST_JOINED = 16_384


class Replay:
    __slots__ = ("checkpoint", "chunks", "delivered", "position", "sent")

    def __init__(self) -> None:
        self.checkpoint, self.position = b"", 0
        self.chunks: list[Chunk] = []  # the input past `position`
        self.sent = 0  # the cost of all the input
        self.delivered = 0  # the `output_size` of all the finals

    def add(self, chunk: Chunk, size: int) -> None:
        """Text is joined to the chunk before, which costs the same. Thousands of small lists would
        keep the garbage collector busy, and be slower to replay."""
        chunks = self.chunks
        last = chunks[-1] if chunk and chunks else None
        last = None if isinstance(last, str) and len(last) > _LONGEST_JOINED else last
        self.sent += size
        if last and isinstance(last, list) and isinstance(chunk, list):
            last += chunk
        elif last and isinstance(last, str) and isinstance(chunk, str):
            chunks[-1] = last + chunk
        else:
            chunks.append(chunk[:] if type(chunk) is list else chunk)

    def advance(self, position: int, checkpoint: bytes) -> None:
        self.checkpoint, self.position = checkpoint, position
        chunks, first, kept = self.chunks, len(self.chunks), 0
        while kept < self.sent - position:
            first -= 1
            kept += cost(chunks[first])
        del chunks[:first]
        if covered := kept - (self.sent - position):  # it lies inside a large chunk
            chunks[0] = after(chunks[0], covered)
