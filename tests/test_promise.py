"""A stream's result depends on its own input alone. Every task's models join these tests."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, predict_all
from recurra.core.chunks import FLUSH
from recurra.core.decoding import MODELS_CHOICE
from recurra.core.errors import BadInput
from recurra.core.results import Boundary
from recurra.engine import snapshot
from recurra.engine.engine import Engine
from recurra.runtime import tune
from recurra.runtime.device import Device
from support import MAX_SENTENCE, MODELS, TEXT, TRANSLATORS, sentences, whole

WORDS = st.sampled_from(["the", "old", "dog", "duck", "Zoë", "can't", "3.5", "好", "unseen", "."])
TEXTS = st.lists(WORDS.map("{} ".format) | st.sampled_from(["\n", ",", "x"]), max_size=40).map(
    "".join
)
INPUTS = TEXTS | st.lists(WORDS, max_size=30)


def forms(names):
    return {"params": [(n, p) for n in names for p in ("int8", "float")], "ids": "-".join}


@pytest.fixture(scope="module", **forms(MODELS | TRANSLATORS))
def twins(request, store):
    return load_twice(store, *request.param)


@pytest.fixture(scope="module", **forms(MODELS))
def taggers(request, store):
    return load_twice(store, *request.param)


def load_twice(store, name, precision):
    """One model loaded twice, as two servers would."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune, "_NARROWEST_SCANNED", 1)  # take the path of wide models
        patch.setattr(tune, "_NARROWEST_QUANTIZED", 16)
        catalogs = [
            Catalog(store, Device(threads=n), LIMITS, int8=precision == "int8") for n in (1, 2)
        ]
        models = [catalog.get(name) for catalog in catalogs]
    assert models[0].info.precision.startswith(precision)
    return models


def pieces(data, draw):
    cuts = sorted(draw(st.lists(st.integers(0, len(data)), max_size=12)))
    return [data[a:b] for a, b in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def settle(engine, call, results, guesses=None):
    while engine.has_work or call.outbox:
        engine.turn()
        while call.outbox:
            reply = engine.collect(call)
            for stream_id, tokens in zip(reply.ids, reply.final.rows(), strict=True):
                results[stream_id] += tokens
            if guesses is not None and reply.provisional:
                guesses.update(zip(reply.ids, reply.provisional.rows(), strict=True))


def alone(model, data, decoding=MODELS_CHOICE):
    (result,) = predict_all(Engine(LIMITS), model, [data], decoding)
    return result.tokens or result.passages


@given(inputs=st.lists(INPUTS, min_size=1, max_size=6), data=st.data())
def test_any_chunking_and_any_batch_mates_give_predicts_result(twins, inputs, data):
    engine = Engine(LIMITS)
    call = engine.start_call()
    streams = [engine.open(call, n, twins[0], finals_only=bool(n % 2)) for n in range(len(inputs))]
    scripts = [pieces(one, data.draw) for one in inputs]
    results = [[] for _ in inputs]
    for n in data.draw(st.permutations([n for n, script in enumerate(scripts) for _ in script])):
        engine.feed(streams[n], scripts[n].pop(0))
        if not scripts[n]:
            engine.close(streams[n])
        if data.draw(st.integers(0, 3)) == 0:
            settle(engine, call, results)
    settle(engine, call, results)
    assert list(map(whole, results)) == [alone(twins[0], one) for one in inputs]
    assert not call.streams


@given(one=INPUTS, data=st.data())
def test_a_stream_can_move_to_another_engine_between_any_chunks(twins, one, data):
    results, saved = [[]], None
    for number, chunk in enumerate([*pieces(one, data.draw), FLUSH]):
        engine = Engine(LIMITS)
        call = engine.start_call()
        stream = engine.open(call, 0, twins[number % 2], finals_only=False)
        if saved:
            snapshot.restore(stream, saved)
        engine.feed(stream, chunk)
        settle(engine, call, results)
        saved = snapshot.save(stream)
        engine.end_call(call)
    assert whole(results[0]) == alone(twins[0], one)


def test_a_full_batch_equals_each_alone(twins):
    inputs = [words[: 1 + n % 9] for n, (words, _) in enumerate(sentences(300))] + [TEXT * 80]
    expected = [alone(twins[0], one) for one in inputs]
    for model in twins:
        together = predict_all(Engine(LIMITS), model, inputs)
        assert [result.tokens or result.passages for result in together] == expected


def test_what_is_served_is_what_pytorch_computes(taggers, trainables):
    model = taggers[0]
    trainable, lookahead = trainables[model.info.name], model.info.recipe["lookahead"]
    tokens = alone(model, "The old dog barked. A duck asked the nation")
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
    stream = engine.open(call, 0, taggers[0], finals_only=False)
    for chunk in [FLUSH, "", "old d", [], "", "og", FLUSH, FLUSH, ["old"], [], ["dog"], FLUSH]:
        engine.feed(stream, chunk)
        settle(engine, call, results)
    fresh = [(t.text, t.label, t.score, t.boundary) for t in alone(taggers[0], "old dog")]
    assert [(t.text, t.label, t.score, t.boundary) for t in results[0]] == fresh * 2
    assert [token.start for token in results[0]] == [0, 4, 7, 11]


@pytest.fixture(scope="module")
def catalog(store):
    return Catalog(store, Device(), LIMITS)


def test_a_guess_is_what_the_finals_would_be_now(catalog):
    model, engine = catalog.get("lstm-bi"), Engine(LIMITS)
    call = engine.start_call()
    stream, results, guesses = engine.open(call, 0, model, finals_only=False), [[]], {}
    for length, character in enumerate(TEXT, 1):
        engine.feed(stream, character)
        settle(engine, call, results, guesses)
        assert results[0] + guesses[0] == alone(model, TEXT[:length])
    assert [token.text for token in guesses[0]] == ["They", "walked", "home"]


def test_guesses_are_skipped_under_load_and_made_up_after(catalog):
    engine, count = Engine(LIMITS), 300
    call = engine.start_call()
    for number in range(count):
        engine.feed(engine.open(call, number, catalog.get("gru-bi"), finals_only=False), "old dog")
    engine.turn()
    assert engine.collect(call).provisional is None
    guesses = {}
    settle(engine, call, [[] for _ in range(count)], guesses)
    assert list(guesses.values()) == [alone(catalog.get("gru-bi"), "old dog")] * count


def test_an_overlong_sentence_is_split_and_flagged(catalog):
    tokens = alone(catalog.get("lstm-bi"), ["dog"] * (2 * MAX_SENTENCE + 1))
    marked = {at: token.boundary for at, token in enumerate(tokens) if token.boundary}
    forced = dict.fromkeys([MAX_SENTENCE, 2 * MAX_SENTENCE], Boundary.FORCED)
    assert marked == {0: Boundary.SENTENCE, **forced}


def test_a_damaged_or_foreign_snapshot_is_refused(catalog):
    engine = Engine(LIMITS)
    call = engine.start_call()
    stream = engine.open(call, 0, catalog.get("lstm-ahead"), finals_only=True)
    other = engine.open(call, 1, catalog.get("lstm-now"), finals_only=True)
    good = snapshot.save(stream)
    for damaged in (b"", good[:20], good[:-1], good[:50] + b"\x01" + good[51:]):
        with pytest.raises(BadInput, match="damaged"):
            snapshot.restore(stream, damaged)
    with pytest.raises(BadInput, match="not from model lstm-now@1"):
        snapshot.restore(other, good)
    stream.carry = (9, "", ["too", "many", "words"], [0, 1, 2], 0)
    with pytest.raises(BadInput, match="no stream could have"):
        snapshot.restore(stream, snapshot.save(stream))
