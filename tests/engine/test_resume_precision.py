"""A stream that moves to a replica with other numerics goes on from what was delivered."""

import itertools
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.processes import Server, free_address
from fixtures.results import finals, join_passages
from recurra.api.config import StreamConfig
from recurra.catalog.loading import load_model
from recurra.catalog.local import LIMITS, Local
from recurra.client import FLUSH, Client, Decoding, Token, Utterance, Word, errors
from recurra.client.replay import Replay
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.engine.overlap import Prefix
from recurra.engine.streams import Failure
from recurra.kinds.base import Overlap
from recurra.runtime.device import Device
from recurra.store.store import Store

SENTENCES = [
    f"{who} {did} {what} {when}."
    for who, did, what, when in itertools.product(
        ["My uncle", "The tall teacher"],
        ["bought", "painted", "will sell"],
        ["a red umbrella", "some flowers"],
        ["last winter", "near the river", "for her birthday"],
    )
]


def test_a_sentence_of_another_length_at_another_precision_costs_the_next_nothing(tmp_path):
    shutil.copytree(ROOT / "models/en-zh", tmp_path / "en-zh")
    int8, exact = (Local(tmp_path, int8=flag) for flag in (True, False))
    answers = zip(*(one.predict_many("en-zh", SENTENCES) for one in (int8, exact)), strict=True)
    first = next(
        s for s, (a, b) in zip(SENTENCES, answers, strict=True) if len(a.text) != len(b.text)
    )
    address, got = free_address(), []
    with Client(address) as client:
        with Server(tmp_path, listen=address) as server:
            stream = client.open("en-zh")
            stream.send(first)
            stream.flush()
            while stream.pending:
                got += stream.receive().final
            server.process.kill()
        with Server(tmp_path, "--float", listen=address):
            stream.send("I like dogs.")
            stream.close()
            got += finals(stream)
    assert [passage.text for passage in join_passages(got)] == [
        int8.predict("en-zh", first).text,
        exact.predict("en-zh", "I like dogs.").text,
    ]


def replicas(store, name):
    """A model, and the same with noise in its weights that stands for a coarser precision."""
    bundle, rng = Store(ROOT / store).read(name, 1), np.random.default_rng(0)
    files = dict(bundle.files)
    for file in {"decoder.onnx", "head.onnx"} & set(files):
        graph = onnx.load_from_string(files[file])
        for tensor in graph.graph.initializer:
            if (values := onnx.numpy_helper.to_array(tensor)).ndim > 1 and values.dtype.kind == "f":
                noise = rng.normal(1, 0.1, values.shape).astype(values.dtype)
                tensor.CopyFrom(onnx.numpy_helper.from_array(values * noise, tensor.name))
        files[file] = graph.SerializeToString()
    model, noisy = (
        load_model(name, 1, one.with_manifest(int8=False), Device(), LIMITS)
        for one in (bundle, replace(bundle, files=files))
    )
    return model, replace(noisy, info=replace(noisy.info, precision="int8"))


def serve(model, config, chunks, replay=None, progress=True):
    """Yield each engine step's passages, for a new stream or one that resumes from `replay`."""
    engine = Engine(LIMITS)
    call = engine.start_call()
    if replay:
        resume = replay.checkpoint[0], replay.delivered, replay.progress if progress else None
        stream = engine.resume(call, 0, model, config, *resume)
    else:
        stream = engine.open(call, 0, model, config)
    for one in chunks:
        engine.feed(stream, one)
    engine.close(stream)
    while call.streams:
        engine.step()
        while call.outbox:
            if isinstance(reply := engine.collect(call), Failure):
                raise reply.error
            yield reply.final.rows()[0]


def replay_of(model, config, delivered):
    engine, replay = Engine(LIMITS), Replay()
    stream = engine.open(call := engine.start_call(), 0, model, config)
    replay.advance(0, [checkpointing.on_opening(stream, b"")[0].data])
    engine.end_call(call)
    if delivered:
        replay.note_parts(delivered)
    return replay


PROMPTS = ["the old", FLUSH, "a dog ", FLUSH, "every"]
CASES = {
    "translate": ("models", "en-zh", Decoding(), [" ".join(SENTENCES[18:22])]),
    "greedy": ("models", "en-zh", Decoding(beam=1), [" ".join(SENTENCES[16:24])]),
    "generate": ("tests/formats/1", "generate", Decoding(max_tokens=24, seed=3), PROMPTS),
    "caption": (
        "tests/formats/1",
        "caption",
        Decoding(beam=1, max_tokens=12),
        [image_bytes(picture("red")), FLUSH, image_bytes(picture("blue"))],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_text_goes_on_from_wherever_it_was_cut_off(case):
    *place, decoding, chunks = CASES[case]
    (model, other), config = replicas(*place), StreamConfig(False, decoding, None, True)
    steps = list(filter(None, serve(model, config, chunks)))
    ours = join_passages([passage for step in steps for passage in step])
    theirs = join_passages([passage for step in serve(other, config, chunks) for passage in step])
    forced = 0
    for cut in range(1, len(steps)):
        delivered = [passage for step in steps[:cut] for passage in step]
        replay, done = replay_of(model, config, delivered), sum(p.done for p in delivered)
        assert join_passages(sum(serve(model, config, chunks, replay), delivered)) == ours
        got = join_passages(sum(serve(other, config, chunks, replay), delivered))
        assert (got[:done], got[done + 1 :]) == (ours[:done], theirs[done + 1 :])
        begun = replay.progress.unfinished_text
        if theirs[done].text.startswith(begun) and case != "generate":
            assert got[done] == theirs[done]
        # The sentence is one that the second replica writes whole when it is held to that start.
        answer = written_in_full(other, config, chunks, done, begun)
        assert answer.startswith(begun) and got[done].text == answer
        forced += not theirs[done].text.startswith(begun)
    assert forced


def written_in_full(model, config, chunks, index, prefix):
    with pytest.MonkeyPatch.context() as patch:
        pipeline, begin = model.pipeline, model.pipeline.begin
        patch.setattr(
            pipeline, "begin", lambda one: pipeline.with_prefix(begin(one), Prefix(index, prefix))
        )
        return join_passages([p for step in serve(model, config, chunks) for p in step])[index].text


@pytest.mark.parametrize("case", ["translate", "generate", "caption"])
def test_text_that_cannot_be_continued_fails_its_stream(case):
    *place, decoding, chunks = CASES[case]
    (model, other), config = replicas(*place), StreamConfig(False, decoding, None, True)
    (start, *_) = next(filter(None, serve(model, config, chunks)))
    replay = replay_of(model, config, [start])
    assert list(serve(model, config, chunks, replay, progress=False))
    with pytest.raises(errors.BadInput, match="cannot continue the text"):
        list(serve(other, config, chunks, replay, progress=False))
    replay = replay_of(
        model, config, [start._replace(text="no model wrote this " * 99, done=False)]
    )
    with pytest.raises(errors.BadInput, match="cannot continue the text"):
        list(serve(other, config, chunks, replay))


def trimmed(delivered, *again):
    replay, kept = Replay(), []
    replay.last_final = delivered[-1]
    overlap = Overlap(len(delivered), replay.progress)
    for items in again:
        kept += items if overlap.passed else overlap.trim(items)
    return kept


def test_words_that_are_split_otherwise_are_neither_lost_nor_repeated():
    def tokens(*spans):
        return [Token("I can't go"[a:b], a, b, "X", 1.0, 0) for a, b in spans]

    joined, split = tokens((0, 1), (2, 7), (8, 10)), tokens((0, 1), (2, 4), (4, 7), (8, 10))
    assert trimmed(joined[:2], split[:2], split[2:]) == trimmed(split[:3], joined) == joined[2:]
    assert trimmed(split[:2], joined) == split[2:]


def test_speech_that_is_split_otherwise_is_neither_lost_nor_repeated():
    def said(*numbers):
        words = tuple(Word(f"w{n}", n, n + 0.9, 1.0) for n in numbers)
        return Utterance(" ".join(w.text for w in words), numbers[0], words[-1].end_s, words=words)

    assert trimmed([said(1, 2)], [said(1)], [said(2), said(3)]) == [said(3)]
    assert trimmed([said(1), said(2)], [said(1, 2)], [said(3)]) == [said(3)]
    assert trimmed([said(1)], [said(1, 2, 3)]) == [said(2, 3)]
