"""Reading a recogniser's files: manifests of transcribed clips, and recordings to transcribe."""

import json
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from recurra.core.errors import BadInput, RecurraError
from recurra.core.recording import Recording
from recurra.io.files import UTF_8, locate, read_lines
from recurra.io.tables import Column, read_table
from recurra.kinds.audio import Audio
from recurra.metrics.base import Scores
from recurra.metrics.wer import transcript_scores
from recurra.tasks.base import Input, Pack, Predict
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.text.spacing import words_of

_AUDIO_NAMES = "audio_filepath", "path", "audio", "wav_filename", "file_name", "file", "wav"
_TEXT_NAMES = "text", "sentence", "transcript", "transcription"


class Clip(NamedTuple):
    """One example: a recording, or a part of one, with its transcript."""

    path: str
    text: str
    rate: int
    frames: int
    start: int | None = None  # set where the clip is a part of its file

    @property
    def seconds(self) -> float:
        """The clip's duration."""
        return self.frames / self.rate

    def audio(self) -> Audio:
        """Read the clip's audio from its file."""
        if self.start is None:
            return Audio.read(self.path)
        recording = _open(self.path)
        return Audio(b"".join(recording.blocks(self.start, self.frames)), recording.format)


@lru_cache(1)  # the parts of a file are usually neighbours
def _open(path: str) -> Recording:
    return Recording(Audio.read(path))


def read_examples(source: str, recipe: TranscribeRecipe, *, training: bool = False) -> list[Clip]:
    """Read a manifest. Every audio file is opened, so that a bad one is found before training."""
    columns = {
        "audio": Column(_AUDIO_NAMES, recipe.audio_column),
        "text": Column(_TEXT_NAMES, recipe.text_column),
    }
    table = read_table(source, read_lines(source, recipe.encoding), columns.values())
    part = [Column([name]).named_in(table.names) for name in ("offset", "duration")]
    clips = []
    _open.cache_clear()
    for number, (path, *cells) in table.pick([*table.find(columns), *part]):
        try:
            clips.append(_clip(locate(path, source, "clips"), *cells))
        except RecurraError as error:
            raise type(error)(f"{source}:{number}: {error}") from None
    if not any(words_of(clip.text) for clip in clips):
        raise BadInput(f"{source} has no transcribed clips")
    return clips


def _clip(path: str, text: str, offset: str, duration: str) -> Clip:
    """Make a clip from a manifest row's cells. `offset` and `duration` may be empty."""
    recording = _open(path)
    form, frames = recording.format, recording.frames
    if frames is None:
        frames = sum(map(len, recording.blocks())) // form.frame_bytes
    if not offset:
        return Clip(path, text, form.rate, frames)
    start = _frames(offset, form.rate)
    if start >= frames:
        raise BadInput(f"{path} lasts {frames / form.rate:.2f} s, and the offset is past its end")
    length = _frames(duration or "0", form.rate) or frames
    return Clip(path, text, form.rate, min(length, frames - start), start)


def _frames(seconds: str, rate: int) -> int:
    """Parse a cell of seconds as a number of samples."""
    try:
        frames = float(seconds.replace(",", ".")) * rate
    except ValueError:
        frames = math.nan
    if not 0 <= frames < math.inf:
        raise BadInput(f"an offset or duration is a number of seconds, not {seconds!r:.40}")
    return round(frames)


def pack(source: str, recipe: TranscribeRecipe, folder: str) -> Pack:
    """Gather an upload: the audio files, and a new manifest that names them by number."""
    clips, rows = read_examples(source, recipe), []
    paths = dict.fromkeys(clip.path for clip in clips)
    names = {path: f"{number // 1000}/{number}" for number, path in enumerate(paths)}
    for clip in clips:
        row = {"path": names[clip.path], "text": clip.text}
        if clip.start is not None:
            row |= {"offset": str(clip.start / clip.rate), "duration": str(clip.seconds)}
        rows.append(json.dumps(row) + "\n")
    files: list[tuple[str, str | bytes]] = [(f"{folder}/clips.jsonl", "".join(rows).encode())]
    files += [(f"{folder}/{name}", path) for path, name in names.items()]
    return Pack(files[0][0], files, ("audio_column=", "text_column=", f"encoding={UTF_8}"))


def read_inputs(source: str, recipe: TranscribeRecipe) -> Iterator[Input]:
    """Yield the recording at `source` as one input, to be read when it is sent."""
    yield Input(partial(Audio.read, source), lambda result: result.text + "\n")


def evaluate(examples: Sequence[Clip], predict: Predict) -> Scores:
    """Transcribe the clips, and score the text against their transcripts."""
    results = predict(clip.audio() for clip in examples)
    return transcript_scores([result.text for result in results], [clip.text for clip in examples])
