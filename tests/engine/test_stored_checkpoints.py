"""A stream checkpoint of every format, from every kind of stored model, still resumes."""

import base64
import json

import numpy as np
import pytest

from fixtures.audio import raw_audio, tone_audio
from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.onnx_models import total_chunk
from fixtures.results import Near, join_passages
from fixtures.series import measurements
from fixtures.text import TEXT
from recurra.api.config import StreamConfig
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS
from recurra.engine.engine import Engine
from recurra.kinds.audio import AudioFormat
from recurra.kinds.chunks import FLUSH, as_chunk
from recurra.runtime.device import Device
from recurra.store.store import Store

FORMATS = ROOT / "tests/formats"
MODELS = Store(FORMATS / "1")
AUDIO = AudioFormat(11_025, "pcm16", 2)


def script(name):
    """The stream's configuration, its input before the stored checkpoint, and the rest."""
    config = StreamConfig(True)
    if name.startswith("transcribe"):
        data = raw_audio(tone_audio(["do", "re", "mi", "a"], AUDIO.rate), AUDIO)
        return config._replace(audio=AUDIO), [data[:30_001]], [data[30_001:]]
    if name.startswith(("forecast", "classify_series")):
        rows = np.array([*measurements(12)])
        return config, [{"values": rows[:7]}], [{"values": rows[7:]}]
    if name == "imported":
        return config, [total_chunk(1, 2)], [total_chunk(3, row=1)]
    if name == "caption":
        return (
            config,
            [image_bytes(picture("red"), compress_level=0), FLUSH],
            [image_bytes(picture("blue"))],
        )
    if name in ("tree", "graph"):
        document = json.loads((FORMATS / "1/expected.json").read_text("utf-8"))["others"][name][0]
        return config, [document, FLUSH], [document]
    return config, [TEXT[:43]], [TEXT[43:]]


def run(engine, stream, chunks):
    """Feed the chunks, and return the finals."""
    (call,), results = engine.calls, []
    for one in chunks:
        engine.feed(stream, as_chunk(one))
    while engine.has_work or call.outbox:
        engine.step()
        while call.outbox:
            results += engine.collect(call).final.rows()[0]
    return results


def comparable(finals):
    """With numbers in lists, since the checkpoints were made on another processor."""
    items = [
        list(one.lists().values()) if hasattr(one, "lists") else one
        for one in join_passages(finals)
    ]
    return [[part for part in item if not isinstance(part, dict)] for item in items]


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize("name", MODELS.names())
def test_a_stored_checkpoint_resumes(name, number):
    checkpoint = json.loads((FORMATS / f"checkpoints-{number}.json").read_text())[name]
    model = Catalog(MODELS, Device(), LIMITS, int8=False).get(name)
    config, before, after = script(name)
    first, second = Engine(LIMITS), Engine(LIMITS)
    unbroken = first.open(first.start_call(), 0, model, config)
    run(first, unbroken, before)
    resumed = second.resume(
        second.start_call(), 0, model, config, base64.b64decode(checkpoint), unbroken.delivered
    )
    expected = comparable(run(first, unbroken, [*after, FLUSH]))
    assert expected
    assert Near(comparable(run(second, resumed, [*after, FLUSH]))) == expected
