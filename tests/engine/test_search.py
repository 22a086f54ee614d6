"""Search in the engine: against a plain PyTorch reference, and as requests come and go."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.engines import PRECISIONS, load_twice, predict_alone, run_until_idle
from fixtures.models import TRANSLATORS
from fixtures.results import join_passages
from fixtures.text import TEXT, pairs
from recurra.api.config import StreamConfig
from recurra.api.decoding import Decoding
from recurra.catalog.local import LIMITS
from recurra.core.errors import InternalError
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.engine.search.beam import Beam
from recurra.engine.streams import Failure
from recurra.kinds.chunks import FLUSH
from recurra.kinds.columns import output_size
from recurra.kinds.tokens import Boundary
from recurra.runtime.cuda.device_view import DeviceView, on_host
from recurra.text.subwords import END

SOURCES = [source for source, _ in pairs(64)]


@torch.no_grad()
def next_scores(trainable, source, written):
    """Runs the training-time network over the whole prefix, with no state carried."""
    ids = torch.tensor([*trainable.source.encode(source), END])[:, None]
    state, memory = trainable.network.encode(ids, torch.tensor([len(ids)]))
    y, _ = trainable.network.decoder(torch.tensor([END, *written])[:, None], state, memory)
    scores = trainable.network.decoder.head(y[-1, 0]).log_softmax(-1).tolist()
    if not written:
        scores[END] = -math.inf
    return scores


def reference_beam(trainable, source, width, longest):
    live, ended = [(0.0, [])], []
    while live:
        grown = [
            (total + score, [*ids, piece])
            for total, ids in live
            for piece, score in enumerate(next_scores(trainable, source, ids))
        ]
        best = sorted(grown, reverse=True)[: width - len(ended)]
        live = [one for one in best if one[1][-1] != END and len(one[1]) < longest]
        ended += [(total / len(ids), ids) for total, ids in best if (total, ids) not in live]
    return [(trainable.target.decode(ids), score) for score, ids in sorted(ended, reverse=True)]


@pytest.fixture(
    scope="module",
    params=[(n, form) for n in TRANSLATORS for form in PRECISIONS if form != "int8"],
    ids="-".join,
)
def served(request, store, trainables):
    return load_twice(store, *request.param)[0], trainables[request.param[0]]


@pytest.fixture(params=[form for form in PRECISIONS if form != "float"])
def model(request, store):
    return load_twice(store, "translator-lstm", request.param)[0]


@pytest.mark.parametrize("width", [2, 5])
def test_the_served_search_equals_a_plain_pytorch_one(served, width):
    model, trainable = served
    for source in SOURCES[:4]:
        (passage,) = predict_alone(model, source, Decoding(width, width, 12))
        texts, scores = zip(*reference_beam(trainable, source, width, 12), strict=True)
        assert tuple(one.text for one in passage.alternatives) == texts
        assert [one.score for one in passage.alternatives] == pytest.approx(scores, abs=1e-4)
        assert (passage.text, passage.score) == passage.alternatives[0]


def test_a_beam_of_one_is_greedy(served):
    model, trainable = served
    for source in SOURCES[:6]:
        ids = []
        while len(ids) < 20 and END not in ids:
            ids.append(int(np.argmax(next_scores(trainable, source, ids))))
        (passage,) = predict_alone(model, source, Decoding(1, 0, 20))
        assert (passage.text, passage.cut_short) == (trainable.target.decode(ids), END not in ids)


def test_a_beam_on_paper():
    beam = Beam(2, 9, length_penalty=1, end=0)
    assert beam.advance([[-0.1, -1, -2]], [[0, 7, 8]]) == [0, 0]  # it may not end at once
    assert beam.advance([[-1, -2, -9], [-5, -6, -9]], [[5, 0, 6], [5, 6, 0]]) == [0]
    assert (beam.live, beam.agreed()) == ([(-2, (7, 5))], [7])
    assert beam.advance([[-2, -3]], [[0, 6]]) == []
    # The longer one is less likely, -4 against -3, but wins for each token.
    assert [(one.score, one.ids) for one in beam.ended] == [(-4 / 3, (7, 5)), (-3 / 2, (7,))]


def opened(engine, model, text, decoding):
    call = engine.start_call()
    stream = engine.open(call, 0, model, StreamConfig(False, decoding))
    engine.feed(stream, text)
    engine.close(stream)
    return call


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(1, 9), st.integers(0, 4)), max_size=8))
def test_beams_of_any_width_join_at_any_step_and_change_nothing(served, requests):
    model, engine, calls = served[0], Engine(LIMITS), {}
    for number, (width, repeats, wait) in enumerate(requests):
        request = SOURCES[number][:-1] * repeats, Decoding(width, width, 10)
        calls[opened(engine, model, *request)] = request
        for _ in range(wait):
            engine.step()
    for call, request in calls.items():
        run_until_idle(engine, call, results := [[]])
        assert join_passages(results[0]) == predict_alone(model, *request)


def long_requests(engine, model, count):
    call = engine.start_call()
    for number in range(count):
        stream = engine.open(call, number, model, StreamConfig(True, Decoding(1, 0, 400)))
        engine.feed(stream, "dog\n")
    engine.step()
    for search in model.pipeline.runner._searches:
        search.beam._end = None  # so that they run to their limit
    return call


def test_a_short_request_starts_at_once_among_64_long_ones(model):
    engine = Engine(LIMITS)
    long_requests(engine, model, 64)
    short = opened(engine, model, "a dog", Decoding(5, 0, 1))
    engine.step()
    assert engine.collect(short).closed == [0]  # one step began it, and was all that it needed
    assert len(model.pipeline.runner._searches) == 64


def test_a_cancelled_request_stops_costing_at_once(model):
    engine, runner = Engine(LIMITS), model.pipeline.runner
    empty = runner.room()
    call = long_requests(engine, model, 3)
    engine.drop(call.streams[0])
    assert runner.room() == (empty[0] - 2, empty[1] - 2)
    engine.end_call(call)
    engine.step()
    assert (runner.room(), engine.has_work, model.pipeline._searches) == (empty, False, {})


def test_a_search_that_the_model_fails_on_takes_no_other_with_it(model):
    engine, decoding = Engine(LIMITS), Decoding(3, 0, 12)
    expected = [predict_alone(model, source, decoding) for source in SOURCES[:5]]
    expected[2] = InternalError
    calls = [opened(engine, model, source, decoding) for source in SOURCES[:5]]
    engine.step()
    runner = model.pipeline.runner
    state, rows = runner._state, runner._searches[2].rows
    if isinstance(state, DeviceView):
        state.gather_scatter.scatter(state.table, rows, np.full_like(on_host(state[rows]), np.nan))
    else:
        state[rows] = np.nan
    got = [[] for _ in calls]
    while any(call.streams or call.outbox for call in calls):
        engine.step()
        for number, call in enumerate(calls):
            if call.outbox:
                reply = engine.collect(call)
                failed = isinstance(reply, Failure)
                got[number] = (
                    type(reply.error)
                    if failed
                    else join_passages(got[number] + reply.final.rows()[0])
                )
    assert got == expected


@pytest.mark.parametrize("turns", [1, 3, 7])
def test_a_stream_moved_in_mid_sentence_loses_and_repeats_nothing(store, turns):
    replicas, results, saved = load_twice(store, "translator-lstm", "int8"), [], None
    for model in replicas:
        engine = Engine(LIMITS)
        call = engine.start_call()
        stream = engine.open(call, 0, model, StreamConfig(False, Decoding(1, 0, 9)))
        if saved:
            checkpointing.restore(stream, saved.data, output_size(results))
        else:
            engine.feed(stream, TEXT)
        engine.feed(stream, FLUSH)
        for _ in range(1000 if saved else turns):
            engine.step()
            while call.outbox:
                results += engine.collect(call).final.rows()[0]
        saved = checkpointing.save([stream])[0]
        engine.end_call(call)
    assert len(results) > 3
    assert join_passages(results) == predict_alone(replicas[0], TEXT, Decoding(1, 0, 9))


def test_no_source_is_dropped_however_long(model, trainables, monkeypatch):
    encoded, join = [], model.pipeline.runner.join
    monkeypatch.setattr(
        model.pipeline.runner, "join", lambda s, x, n: [encoded.extend(x), join(s, x, n)]
    )
    text = "the old dog " * 400 + "好" * 100 + "\n\n\x01\nlast"
    passages = predict_alone(model, text, Decoding(1, 0, 2))
    read = trainables["translator-lstm"].source.decode(encoded)
    assert read.replace(" ", "") == "".join(text.replace("\x01", "").split())
    assert {passage.boundary for passage in passages[1:-2]} == {Boundary.FORCED}
    assert "".join(passage.text for passage in passages).count("\n") == 3
