"""Serving a translator: chunks to sentences, and each sentence to a job for search."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.kinds.chunks import Chunk
from recurra.kinds.tokens import Boundary
from recurra.pipelines.beam_search import BeamSearchPipeline, CodecState, Encoded, Job
from recurra.runtime.loader import Loader
from recurra.tasks.translate.recipe import SOURCE_FILE, TranslateRecipe
from recurra.text import sentences
from recurra.text.sentences import Offset, SplitterState
from recurra.text.subwords import END, Vocabulary

_PIECES_A_TURN = 1024
_Ids = list[Annotated[int, Field(ge=0)]]
_Separator = Annotated[str, Field(pattern=r"^(\n*| )$")]
_Jobs = Annotated[list[tuple[_Ids, _Separator, Offset, Offset, Boundary]], Field(max_length=8192)]
_CODEC_STATE = TypeAdapter(tuple[Any, Any, SplitterState, _Jobs, Offset, Offset])


class Translator(BeamSearchPipeline):
    def __init__(self, loader: Loader) -> None:
        self._recipe = recipe = TranslateRecipe.model_validate(loader.recipe)
        super().__init__(loader, recipe.beam, recipe.length_penalty, SplitterState())
        self._source = Vocabulary(loader.files[SOURCE_FILE])

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        return super().dump_codec_state(
            (None, None, codec_state.reading, codec_state.jobs, codec_state.done, codec_state.sent)
        )

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        _, _, reading, jobs, done, sent = _CODEC_STATE.validate_json(data)
        longest, size = self._recipe.max_sentence_pieces, self._source.size
        valid = all(len(ids) <= longest and max(ids, default=0) < size for ids, *_ in jobs)
        if not valid or reading.position < len(reading.held):
            raise ValueError("the unfinished sentences do not fit the model")
        return fresh._replace(
            reading=reading, jobs=tuple(map(Job._make, jobs)), done=done, sent=sent
        )

    def _read(self, row: int, codec_state: CodecState, chunks: list[Chunk]) -> CodecState:
        reading, complete = sentences.read(codec_state.reading, chunks)
        jobs = list(codec_state.jobs)
        for text, start, end, line_breaks, boundary in complete:
            for ids in self._parts(self._source.encode(text)):
                space = " " if self._target.uses_spaces and (jobs or codec_state.done) else ""
                jobs.append(Job(ids, "\n" * line_breaks or space, start, end, boundary))
                line_breaks, boundary = 0, Boundary.FORCED
        return codec_state._replace(reading=reading, jobs=tuple(jobs))

    def _parts(self, ids: list[int]) -> list[list[int]]:
        """A sentence within the model's length, split between words where it can be."""
        longest, parts = self._recipe.max_sentence_pieces, []
        while len(ids) > longest:
            between = (at for at in range(longest, 0, -1) if self._source.starts_word(ids[at]))
            cut = next(between, longest)
            parts.append(ids[:cut])
            ids = ids[cut:]
        return [*parts, ids]

    def _encode(self, row: int, source: list[int]) -> Encoded:
        count = len(source)
        return Encoded(np.array([*source, END]), 3 * count + 10, (count + 1) / _PIECES_A_TURN)
