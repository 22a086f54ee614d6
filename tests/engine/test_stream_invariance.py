"""A stream's result depends on its input alone, whatever its chunks, its batch or its engine."""

import contextlib
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.audio import noise_audio
from fixtures.engines import (
    PRECISIONS,
    SPEECH_DECODING,
    config_for,
    load_twice,
    predict_alone,
    run_until_idle,
)
from fixtures.environment import ON_CUDA, bound_device
from fixtures.models import EVERY_MODEL, MAX_SENTENCE, RECOGNISERS, TAGGERS
from fixtures.note_recogniser import import_folder
from fixtures.results import Near, join_passages
from fixtures.text import TEXT, sentences
from recurra.api.config import StreamConfig
from recurra.api.decoding import DEFAULT_DECODING
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, predict_all
from recurra.core.errors import BadInput, TooLarge
from recurra.engine import checkpointing
from recurra.engine.batching_policy import should_gather_audio
from recurra.engine.engine import Engine
from recurra.kinds.audio import SAMPLE_BYTES, Audio, AudioFormat
from recurra.kinds.chunks import FLUSH
from recurra.kinds.columns import output_size
from recurra.kinds.tokens import Boundary
from recurra.runtime.device import Device
from recurra.store.store import Store

WORDS = st.sampled_from(["the", "old", "dog", "duck", "Zoë", "can't", "3.5", "好", "unseen", "."])
TEXTS = st.lists(WORDS.map("{} ".format) | st.sampled_from(["\n", ",", "x"]), max_size=40).map(
    "".join
)
INPUTS = TEXTS | st.lists(WORDS, max_size=30)
FORMATS = st.builds(
    AudioFormat,
    st.sampled_from([8000, 11025, 16_000, 44_100]),
    st.sampled_from(list(SAMPLE_BYTES)),
    st.integers(1, 3),
)


SOUNDS = st.builds(noise_audio, FORMATS, st.floats(0, 2), st.integers(0, 99))


def inputs_for(model):
    return SOUNDS if model.pipeline.takes_audio else INPUTS


def at_every_precision(names, more=()):
    return {"params": [*((n, p) for n in names for p in PRECISIONS), *more], "ids": "-".join}


IMPORTED = [("zipformer2-tiny", "int8"), ("lstm-tiny", "bound")]


@pytest.fixture(scope="module", **at_every_precision(EVERY_MODEL, IMPORTED))
def replicas(request, store, sherpa_folder, tmp_path_factory):
    name, precision = request.param
    if request.param in IMPORTED:
        store = Store(tmp_path_factory.mktemp("imported"))
        import_folder(sherpa_folder(name), store.root, name, int8_max_error=1)
    return load_twice(store, name, precision)


@pytest.fixture(scope="module", **at_every_precision(TAGGERS))
def taggers(request, store):
    return load_twice(store, *request.param)


def random_chunks(data, draw):
    data = data.data if isinstance(data, Audio) else data
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@given(data=st.data())
def test_any_chunking_and_any_batching_give_predicts_result(replicas, data):
    inputs = data.draw(st.lists(inputs_for(replicas[0]), min_size=1, max_size=6))
    engine = Engine(LIMITS)
    call = engine.start_call()
    streams = [
        engine.open(call, n, replicas[0], config_for(one, bool(n % 2)))
        for n, one in enumerate(inputs)
    ]
    scripts = [random_chunks(one, data.draw) for one in inputs]
    results = [[] for _ in inputs]
    for n in data.draw(st.permutations([n for n, script in enumerate(scripts) for _ in script])):
        engine.feed(streams[n], scripts[n].pop(0))
        if not scripts[n]:
            engine.close(streams[n])
        if data.draw(st.integers(0, 3)) == 0:
            run_until_idle(engine, call, results)
    run_until_idle(engine, call, results)
    assert list(map(join_passages, results)) == [predict_alone(replicas[0], one) for one in inputs]
    assert not call.streams


@given(data=st.data())
def test_a_stream_can_move_to_another_engine_between_any_chunks(replicas, data):
    one, results, saved = data.draw(inputs_for(replicas[0])), [[]], None
    for number, chunk in enumerate([*random_chunks(one, data.draw), FLUSH]):
        engine = Engine(LIMITS)
        call = engine.start_call()
        stream = engine.open(call, 0, replicas[number % 2], config_for(one, False))
        if saved:
            checkpointing.restore(stream, saved.data, output_size(results[0]))
        engine.feed(stream, chunk)
        run_until_idle(engine, call, results)
        saved = checkpointing.save([stream])[0]
        engine.end_call(call)
    assert join_passages(results[0]) == predict_alone(replicas[0], one)


def test_a_full_batch_equals_each_alone(replicas):
    inputs = [words[: 1 + n % 9] for n, (words, _) in enumerate(sentences(300))] + [TEXT * 80]
    inputs[::3] = map(" ".join, inputs[::3])
    decoding = DEFAULT_DECODING
    if replicas[0].pipeline.takes_audio:
        rates, decoding = [8000, 16_000, 22_050], SPEECH_DECODING
        inputs = [
            noise_audio(AudioFormat(rates[n % 3]), n / 100 if n else 35, n) for n in range(70)
        ]
    distinct = {repr(one): one for one in inputs}  # many of the short ones are repeats
    alone = {key: predict_alone(replicas[0], one) for key, one in distinct.items()}
    expected = [alone[repr(one)] for one in inputs]
    assert sum(map(bool, expected)) > len(inputs) / 2
    for model in replicas:
        together = predict_all(Engine(LIMITS), model, inputs, decoding)
        assert [result.items for result in together] == expected


@pytest.mark.parametrize("name", RECOGNISERS)
def test_audio_in_chunks_of_any_size_and_between_flushes(catalog, name):
    model, form = catalog.get(name), AudioFormat(16_000, "pcm16", 2)
    for size, seconds in (1, 0.3), (3, 0.3), (321, 1), (6400, 25):
        one, engine, results, saved = noise_audio(form, seconds, 1), Engine(LIMITS), [[]], None
        call = engine.start_call()
        stream = engine.open(call, 0, model, config_for(one, False))
        for chunk in [*(one.data[at : at + size] for at in range(0, len(one.data), size)), FLUSH]:
            engine.feed(stream, chunk)
            run_until_idle(engine, call, results)
            if size > 321:
                saved = checkpointing.save([stream])[0]
                checkpointing.restore(stream, saved.data, len(results[0]))
        first = results[0][:]
        assert first == predict_alone(model, one) != []
        for chunk in (FLUSH, b"", one.data, FLUSH):
            engine.feed(stream, chunk)
        run_until_idle(engine, call, results)
        again = results[0][len(first) :]
        assert [(u.text, u.confidence) for u in again] == (Near if ON_CUDA else list)(
            (u.text, u.confidence) for u in first
        )
        assert again[-1].end_s == pytest.approx(first[-1].end_s + seconds, abs=0.002)


@pytest.mark.parametrize("name", RECOGNISERS)
def test_a_recogniser_serves_what_pytorch_computes_from_training_features(store, trainables, name):
    model, trainable = Catalog(store, Device(), LIMITS, int8=False).get(name), trainables[name]
    rate, lookahead = trainable.codec.sample_rate, model.info.recipe["lookahead"]
    one, heard, hear = (
        noise_audio(AudioFormat(rate, "float32"), 1, 3),
        [],
        model.pipeline._model.run,
    )
    model.pipeline._model.run = lambda *given: heard.append(hear(*given)) or heard[-1]
    predict_alone(model, one)
    samples = torch.frombuffer(bytearray(one.data), dtype=torch.float32)
    logits = trainable.logits(samples[None], torch.tensor([26]))
    served = np.concatenate([part.values for part in heard])[lookahead:]
    assert served == pytest.approx(logits[:, 0].softmax(-1).detach().numpy(), abs=1e-3)


def test_what_is_served_is_what_pytorch_computes(taggers, trainables):
    model = taggers[0]
    trainable, lookahead = trainables[model.info.name], model.info.recipe["lookahead"]
    tokens = predict_alone(model, "The old dog barked. A duck asked the nation")
    for sentence in (tokens[:5], tokens[5:]):
        steps = [token.text for token in sentence] + [None] * lookahead
        features = torch.tensor(trainable.codec.encode(steps))[:, None]
        expected = trainable.tagger(features, torch.tensor([len(steps)]))[lookahead:, 0].softmax(-1)
        scores, labels = expected.max(-1)
        tolerance = 1e-5 if model.info.precision == "float32" else 0.03
        assert [token.score for token in sentence] == pytest.approx(scores.tolist(), abs=tolerance)
        if model.info.precision == "float32":
            assert [token.label for token in sentence] == [model.info.labels[n] for n in labels]


def test_a_flush_starts_afresh_and_empty_chunks_change_nothing(taggers):
    engine, results = Engine(LIMITS), [[]]
    call = engine.start_call()
    stream = engine.open(call, 0, taggers[0], StreamConfig(False))
    for chunk in [FLUSH, "", "old d", [], "", "og", FLUSH, FLUSH, ["old"], [], ["dog"], FLUSH]:
        engine.feed(stream, chunk)
        run_until_idle(engine, call, results)
    fresh = [(t.text, t.label, t.score, t.boundary) for t in predict_alone(taggers[0], "old dog")]
    assert [(t.text, t.label, t.score, t.boundary) for t in results[0]] == (
        Near if ON_CUDA else list
    )(fresh * 2)
    assert [token.start for token in results[0]] == [0, 4, 7, 11]


@pytest.fixture(scope="module")
def catalog(store):
    return Catalog(store, bound_device() if ON_CUDA else Device(), LIMITS)


def test_a_partial_result_is_what_the_finals_would_be_if_the_input_ended(catalog):
    model, engine = catalog.get("bilstm-tagger"), Engine(LIMITS)
    call = engine.start_call()
    stream, results, partials = engine.open(call, 0, model, StreamConfig(False)), [[]], {}
    for length, character in enumerate(TEXT, 1):
        engine.feed(stream, character)
        run_until_idle(engine, call, results, partials)
        assert results[0] + partials[0] == predict_alone(model, TEXT[:length])
    assert [token.text for token in partials[0]] == ["They", "walked", "home"]


def test_partial_results_are_skipped_under_load_and_made_up_after(catalog):
    engine, count = Engine(LIMITS), 300
    call = engine.start_call()
    for number in range(count):
        engine.feed(
            engine.open(call, number, catalog.get("bigru-tagger"), StreamConfig(False)), "old dog"
        )
    engine.step()
    assert engine.collect(call).provisional is None
    partials = {}
    run_until_idle(engine, call, [[] for _ in range(count)], partials)
    assert (
        list(partials.values()) == [predict_alone(catalog.get("bigru-tagger"), "old dog")] * count
    )


def test_only_a_trickle_of_live_audio_waits_for_a_batch(store):
    catalog = Catalog(store, bound_device() if ON_CUDA else Device(), LIMITS)
    engine, config = Engine(LIMITS), StreamConfig(audio=AudioFormat(8000))
    call = engine.start_call()
    streams = [engine.open(call, n, catalog.get("speech-lstm"), config) for n in range(24)]
    waits = []
    for stream in streams[:3]:
        engine.feed(stream, bytes(1600))
        waits.append(should_gather_audio(engine.backlog()))
    engine.step()
    engine.feed(streams[0], bytes(1600))
    engine.feed(engine.open(call, 99, catalog.get("lstm-tagger"), StreamConfig()), "text")
    assert [*waits, should_gather_audio(engine.backlog())] == [True, True, False, False]
    engine.end_call(call)


def test_an_overlong_sentence_is_split_and_flagged(catalog):
    tokens = predict_alone(catalog.get("bilstm-tagger"), ["dog"] * (2 * MAX_SENTENCE + 1))
    marked = {at: token.boundary for at, token in enumerate(tokens) if token.boundary}
    forced = dict.fromkeys([MAX_SENTENCE, 2 * MAX_SENTENCE], Boundary.FORCED)
    assert marked == {0: Boundary.SENTENCE, **forced}


def test_a_damaged_oversized_or_foreign_checkpoint_is_refused(catalog):
    engine, model = Engine(LIMITS), catalog.get("lstm-lookahead-tagger")
    call = engine.start_call()
    stream = engine.open(call, 0, model, StreamConfig())
    engine.feed(stream, "a b c d e")
    engine.step()
    good = checkpointing.save([stream])[0].data
    stream.codec_state = (9, "", ["too", "many", "words"], [0, 1, 2], 0)
    audio_config = StreamConfig(audio=AudioFormat(8000))
    heard = checkpointing.save([engine.open(call, 2, catalog.get("speech-lstm"), audio_config)])[
        0
    ].data
    for name, config, data, delivered, message in [
        *(
            ("lstm-lookahead-tagger", stream.config, bad, 9, "damaged")
            for bad in (good[:20], good[:-1], good[:50] + b"\xee" + good[51:])
        ),
        ("lstm-lookahead-tagger", stream.config, good + bytes(35 << 20), 9, "limit is 35,651,584"),
        ("lstm-lookahead-tagger", stream.config, good, 1, "follows 2 results"),
        (
            "lstm-lookahead-tagger",
            stream.config,
            checkpointing.save([stream])[0].data,
            9,
            "no stream could have",
        ),
        ("lstm-tagger", stream.config, good, 9, "not from model lstm-tagger@1"),
        ("speech-lstm", StreamConfig(audio=AudioFormat(16_000)), heard, 0, "another audio format"),
    ]:
        with pytest.raises((BadInput, TooLarge), match=message):
            engine.resume(call, 1, catalog.get(name), config, data, delivered)
        assert list(call.streams) == [0, 2]
    engine.end_call(call)


@given(data=st.data())
def test_a_checkpoint_with_a_true_checksum_and_false_values_harms_only_its_stream(replicas, data):
    one, engine = data.draw(inputs_for(replicas[0])), Engine(LIMITS)
    call, config, chunk = engine.start_call(), config_for(one, False), getattr(one, "data", one)
    first = engine.open(call, 0, replicas[0], config)
    engine.feed(first, chunk)
    run_until_idle(engine, call, [[]])
    body = bytearray(checkpointing.save([first])[0].data[4:])
    for at in data.draw(st.lists(st.integers(1, min(len(body), 150)), max_size=3)):
        body[-at] = data.draw(st.sampled_from(b'0123456789-e,[]"\x7f\xff'))
    engine.drop(first)
    with contextlib.suppress(BadInput):
        forged = struct.pack("<I", zlib.crc32(body)) + body
        engine.resume(call, 1, replicas[0], config, forged, first.delivered)
    engine.open(call, 0, replicas[0], config)
    for stream in call.streams.values():
        engine.feed(stream, chunk)
        engine.close(stream)
    results = [[], []]
    run_until_idle(engine, call, results, may_fail=1)
    assert join_passages(results[0]) == predict_alone(replicas[0], one)
