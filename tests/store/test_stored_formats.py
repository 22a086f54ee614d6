"""Stored models of every format still open, and give the output that was recorded for them."""

import json

import numpy as np
import pytest

from fixtures.audio import audio_file, tone_audio
from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.onnx_models import total_chunk
from fixtures.results import finals
from recurra.catalog.local import Local
from recurra.kinds.audio import Audio
from recurra.kinds.image import Image
from recurra.store.manifest import FORMAT


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_models_of_every_format_still_give_their_output(number):
    folder = ROOT / "tests/formats" / str(number)
    expected = json.loads((folder / "expected.json").read_text("utf-8"))
    local = Local(folder, int8=False)
    assert {info.name for info in local.models()} == {*expected["models"], *expected["others"]}
    for name, (given, text, numbers) in expected["others"].items():
        given = {"values": np.array(given)} if isinstance(given, list) else given
        result = local.predict(
            name, Image(image_bytes(picture(given))) if name == "caption" else given
        )
        got = result.arrays()["forecast"].ravel().tolist() if result.tensors else [result.score]
        assert (result.label or result.text, got) == (text, pytest.approx(numbers, abs=1e-3))
    for name, rows in expected["models"].items():
        if name.startswith("transcribe"):
            heard = local.predict(name, Audio(audio_file(tone_audio(expected["song"])))).utterances
            assert [[one.text, one.confidence] for one in heard] == [
                [text, pytest.approx(p, 1e-2)] for text, p in rows
            ]
            continue
        if name == "imported":
            answers = finals(local.stream(name, [total_chunk(1, 2), total_chunk(3, row=1)]))
            assert [one.lists() for one in answers] == rows
            continue
        items = local.predict(name, expected["text"]).items
        assert [[getattr(item, key, "") for key in ("text", "label")] for item in items] == [
            row[:2] for row in rows
        ]
        assert [item.score for item in items] == pytest.approx([row[2] for row in rows], abs=1e-4)
