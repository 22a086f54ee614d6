"""The translator's pipeline, which splits chunks into sentences and makes each a search job."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, TypeAdapter

from recurra.engine.pipeline import to_json
from recurra.kinds.chunks import Chunk
from recurra.kinds.tokens import Boundary
from recurra.pipelines.beam_search import BeamSearchPipeline, EncoderInput, Job, SearchState
from recurra.runtime.loader import Loader
from recurra.tasks.translate.recipe import SOURCE_VOCABULARY_FILE, TranslateRecipe
from recurra.text import sentences
from recurra.text.sentences import Offset, SplitterState
from recurra.text.subwords import END, Vocabulary

_SUBWORDS_PER_STEP = 1024  # encoded in one engine step
_Ids = list[Annotated[int, Field(ge=0)]]
_Separator = Annotated[str, Field(pattern=r"^(\n*| )$")]
_Jobs = Annotated[list[tuple[_Ids, _Separator, Offset, Offset, Boundary]], Field(max_length=8192)]
# The first two fields are unused, and stay because they are part of the stored format.
_CHECKPOINT = TypeAdapter(tuple[Any, Any, SplitterState, _Jobs, Offset, Offset])

CodecState = SearchState[list[int], SplitterState]


class Translator(BeamSearchPipeline[list[int], SplitterState]):
    """Translates each sentence of a stream as soon as it is complete."""

    def __init__(self, loader: Loader) -> None:
        self._recipe = recipe = TranslateRecipe.model_validate(loader.recipe)
        super().__init__(loader, recipe.beam, recipe.length_penalty, SplitterState())
        self._source = Vocabulary(loader.files[SOURCE_VOCABULARY_FILE])

    def dump_codec_state(self, codec_state: CodecState) -> bytes:
        progress = codec_state.jobs, codec_state.jobs_done, codec_state.chars_sent
        return to_json((None, None, codec_state.reader, *progress)).encode()

    def parse_codec_state(self, data: bytes, fresh: CodecState) -> CodecState:
        _, _, reader, stored_jobs, done, sent = _CHECKPOINT.validate_json(data)
        jobs = tuple(Job(*fields) for fields in stored_jobs)
        longest, size = self._recipe.max_sentence_pieces, self._source.size
        valid = all(len(j.source) <= longest and max(j.source, default=0) < size for j in jobs)
        if not valid or reader.position < len(reader.held):
            raise ValueError("the unfinished sentences do not fit the model")
        return fresh._replace(reader=reader, jobs=jobs, jobs_done=done, chars_sent=sent)

    def _add_jobs(self, row: int, state: CodecState, chunks: list[Chunk]) -> CodecState:
        reader, complete = sentences.read(state.reader, chunks)
        jobs = list(state.jobs)
        for text, start, end, line_breaks, boundary in complete:
            for ids in self._split_long(self._source.encode(text)):
                space = " " if self._target.uses_spaces and (jobs or state.jobs_done) else ""
                jobs.append(Job(ids, "\n" * line_breaks or space, start, end, boundary))
                line_breaks, boundary = 0, Boundary.FORCED
        return state._replace(reader=reader, jobs=tuple(jobs))

    def _split_long(self, ids: list[int]) -> list[list[int]]:
        """Split a sentence into parts that the model can take, between words where possible."""
        longest, parts = self._recipe.max_sentence_pieces, []
        while len(ids) > longest:
            between = (at for at in range(longest, 0, -1) if self._source.starts_word(ids[at]))
            cut = next(between, longest)
            parts.append(ids[:cut])
            ids = ids[cut:]
        return [*parts, ids]

    def _encoder_input(self, row: int, source: list[int]) -> EncoderInput:
        count = len(source)
        return EncoderInput(
            np.array([*source, END]), 3 * count + 10, (count + 1) / _SUBWORDS_PER_STEP
        )
