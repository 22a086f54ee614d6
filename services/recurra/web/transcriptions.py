"""`POST /v1/audio/transcriptions`: speech recognition in the form that OpenAI's clients speak."""

import asyncio
import math
from collections.abc import Sequence
from functools import partial

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from recurra.audio.subtitles import srt, vtt
from recurra.core import limits
from recurra.core.errors import BadInput, StreamExpired, TooLarge
from recurra.core.recording import Recording
from recurra.kinds.audio import AUDIO, Audio
from recurra.kinds.objects import JsonObject
from recurra.kinds.utterances import UTTERANCES, Utterance
from recurra.tasks.describe import with_kinds
from recurra.web.api import Backend
from recurra.web.bodies import read_pieces
from recurra.web.inputs import decoding_from_query, parse_parameter, refuse_unknown, text_from_body
from recurra.web.responses import UnsupportedType, json_response

_FORMATS = ("json", "text", "srt", "vtt", "verbose_json")
# Hints that clients often send. A recogniser has one language, no prompt, and does not sample.
_HINTS = ("language", "prompt", "temperature")
_SETTINGS = ("beam", "phrases", "boost", "vocabulary")
_FIELDS = ("file", "model", "response_format", "timestamp_granularities", "stream")
# The least that a part counts against the limit on the body, which also bounds their number.
_FIELD_BYTES = 2048

Fields = list[tuple[str, str]]  # a list's name comes once for each entry


def routes(backend: Backend) -> list[web.RouteDef]:
    """Return the one route."""
    return [web.post("/v1/audio/transcriptions", partial(_transcribe, backend))]


async def _transcribe(backend: Backend, request: web.Request) -> web.Response:
    file, fields = await _read_form(request)
    given = dict(fields)
    if not file or "model" not in given:
        raise BadInput("the form needs a file that is not empty, and a model")
    if parse_parameter("stream", given.get("stream", "false"), bool):
        raise BadInput("this route does not stream; use the WebSocket at /v1/models/NAME/stream")
    response_format = given.get("response_format", "json")
    refuse_unknown([response_format], _FORMATS, "response_format")
    granularities = [text for name, text in fields if name == "timestamp_granularities"]
    refuse_unknown(granularities, ("word", "segment"), "timestamp granularity")
    decoding = decoding_from_query([one for one in fields if one[0] in _SETTINGS])
    info = with_kinds(await backend.model(given["model"]))
    if info.input_kind != AUDIO.name:
        raise BadInput(f"{info.name} is not a speech recogniser")

    (result,) = await backend.predict_many(info.reference, [Audio(file)], decoding=decoding)
    heard = result.utterances
    if response_format == "json":
        return json_response({"text": UTTERANCES.text(heard)})
    if response_format == "verbose_json":
        duration_s = await asyncio.to_thread(_duration_s, file)
        language = given.get("language", "unknown")
        return json_response(_verbose(heard, duration_s, language, "word" in granularities))
    if response_format == "vtt":
        return web.Response(text=vtt(heard), content_type="text/vtt")
    return web.Response(text=srt(heard) if response_format == "srt" else result.text + "\n")


async def _read_form(request: web.Request) -> tuple[bytes, Fields]:
    """Return the bytes of a form's file, and its other fields."""
    if request.content_type != "multipart/form-data":
        raise UnsupportedType("this route takes multipart/form-data, with a file and a model")
    file, room = None, limits.MAX_MEDIA_BODY_BYTES
    fields: Fields = []
    try:
        reader = await request.multipart()
        while (part := await asyncio.wait_for(reader.next(), limits.BODY_TIMEOUT_S)) is not None:
            if not isinstance(part, BodyPartReader):
                raise ValueError("it is nested")
            name = (part.name or "").removesuffix("[]")
            refuse_unknown([name], (*_FIELDS, *_HINTS, *_SETTINGS), "field")
            data = await read_pieces(partial(_next_piece, part), limits.MAX_MEDIA_BODY_BYTES)
            if (room := room - max(len(data), _FIELD_BYTES)) < 0:
                raise TooLarge(f"the form is over {limits.MAX_MEDIA_BODY_BYTES:,} bytes")
            if name != "file":
                fields.append((name, text_from_body(data, None)))
            elif file is None:
                file = data
            else:
                raise BadInput("the form has two files; send one")
    except TimeoutError:
        raise StreamExpired(f"the body stalled for {limits.BODY_TIMEOUT_S:g} s") from None
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError) as error:
        raise BadInput(f"the body is not a well-formed form: {error!s:.100}") from None
    return file or b"", fields


async def _next_piece(part: BodyPartReader) -> bytes:
    """Read on in a part, and return nothing only at its end."""
    while not part.at_eof():
        if piece := await part.read_chunk(65_536):
            return piece
    return b""


def _duration_s(file: bytes) -> float:
    """Return a recording's length, decoding it if its header does not say."""
    recording = Recording(Audio(file))
    frames = recording.frames or sum(map(len, recording.blocks())) // recording.format.frame_bytes
    return frames / recording.format.rate


def _verbose(
    heard: Sequence[Utterance], duration_s: float, language: str, with_words: bool
) -> JsonObject:
    """Return the `verbose_json` form, which has a segment for each utterance."""
    answer: JsonObject = {
        "task": "transcribe",
        "language": language,
        "duration": round(duration_s, 4),
        "text": UTTERANCES.text(heard),
        "segments": [_segment(number, utterance) for number, utterance in enumerate(heard)],
    }
    if with_words:
        answer["words"] = [
            {"word": word.text, "start": round(word.start_s, 4), "end": round(word.end_s, 4)}
            for utterance in heard
            for word in utterance.words
        ]
    return answer


def _segment(number: int, utterance: Utterance) -> JsonObject:
    log_probability = math.log(max(utterance.confidence, 1e-30))
    return {
        "id": number,
        "start": round(utterance.start_s, 4),
        "end": round(utterance.end_s, 4),
        "text": utterance.text,
        "avg_logprob": round(log_probability / max(len(utterance.words), 1), 4),
        # Typed clients need these fields of Whisper's. Their values pass the usual filters.
        "seek": 0,
        "tokens": [],
        "temperature": 0.0,
        "compression_ratio": 1.0,
        "no_speech_prob": 0.0,
    }
