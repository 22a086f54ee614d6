"""The engine on a model whose answers can be worked out on paper: a running total.

Words "1", "2", "3" give labels "1", "3", "6". Lost or swapped state shows at once.
"""

import pytest

from fixtures.running_total import RunningTotal
from recurra.api.config import StreamConfig
from recurra.api.model_info import ModelInfo
from recurra.core.errors import BadInput, InternalError, ServerFull, StreamExpired, TooLarge
from recurra.core.limits import Limits
from recurra.engine.engine import Engine
from recurra.engine.streams import Failure, Model
from recurra.runtime.arena import Arena

LIMITS = Limits(max_streams=64, max_predict_inputs=1, max_calls=3, idle_timeout_s=10)


class Rig:
    def __init__(self):
        self.now = 0.0
        self.engine = Engine(LIMITS, lambda: self.now)
        self.model = Model(ModelInfo("sum", 1), b"", RunningTotal(), Arena(LIMITS.arena_rows, 1))
        self.call = self.engine.start_call()

    def send(self, stream_id, words, call=None):
        call = call or self.call
        if stream_id not in call.streams:
            self.engine.open(call, stream_id, self.model, StreamConfig(True))
        self.engine.feed(call.streams[stream_id], words.split())

    def read(self, call=None):
        call, answers = call or self.call, {}
        while call.outbox:
            message = self.engine.collect(call)
            if isinstance(message, Failure):
                answers[message.id] = type(message.error)
                continue
            for stream_id, tokens in zip(message.ids, message.final.rows(), strict=True):
                answers.setdefault(stream_id, []).extend(token.label for token in tokens)
        return answers

    def step(self, inputs):
        for stream_id, words in inputs.items():
            self.send(stream_id, words)
        self.engine.step()
        return self.read()


@pytest.fixture
def rig():
    return Rig()


def test_streams_share_a_batch_and_keep_their_own_state(rig):
    assert rig.step({1: "1 2", 2: "100"}) == {1: ["1", "3"], 2: ["100"]}
    assert rig.step({2: "200 1", 1: "3"}) == {1: ["6"], 2: ["300", "301"]}
    assert rig.model.pipeline.batches == [2, 2]


def test_ids_are_private_to_a_call(rig):
    other = rig.engine.start_call()
    rig.send(1, "50", other)
    assert rig.step({1: "1"}) == {1: ["1"]}
    assert rig.read(other) == {1: ["50"]}
    assert rig.model.pipeline.batches == [2]


@pytest.mark.parametrize("poison", ["oops", "inf"])
def test_only_the_culprit_fails_and_nobody_advances_twice(rig, poison):
    answers = rig.step({n: poison if n == 41 else "5" for n in range(64)})
    assert answers == {n: InternalError if n == 41 else ["5"] for n in range(64)}
    assert len(rig.model.pipeline.batches) == 1 + 2 * 6
    assert rig.step(dict.fromkeys(range(64), "1")) == {
        n: ["1" if n == 41 else "6"] for n in range(64)
    }


def test_a_short_input_does_not_wait_for_long_ones(rig):
    other = rig.engine.start_call()
    for number in range(40):
        rig.send(number, "1 " * 5000)
    rig.engine.step()
    rig.send(0, "7", other)
    rig.engine.step()
    rig.engine.step()
    assert rig.read(other) == {0: ["7"]}
    assert all(stream.inbox for stream in rig.call.streams.values())


def test_a_batch_holds_few_streams_whose_state_is_large(rig):
    rig.model.pipeline.state_size = 2**20  # as if each had 4 MB
    for number in range(40):
        rig.send(number, "1")
    while rig.engine.has_work:
        rig.engine.step()
    assert rig.read() == {number: ["1"] for number in range(40)}
    assert rig.model.pipeline.batches == [16, 16, 8]


def test_a_call_that_is_not_read_waits_and_loses_nothing(rig):
    rig.send(1, "1 " * 9000)
    while rig.engine.has_work:
        rig.engine.step()
    assert len(rig.call.outbox) == 4
    assert not rig.call.wants_input
    totals = []
    while rig.call.outbox:
        totals += rig.read()[1]
        rig.engine.step()
    assert totals == [str(n) for n in range(1, 9001)]
    assert rig.call.unanswered == 0


def test_limits_refuse_at_once_and_ending_frees_everything(rig):
    rig.step(dict.fromkeys(range(64), "9"))
    with pytest.raises(ServerFull, match="64 open streams"):
        rig.send(64, "1")
    calls = [rig.engine.start_call(), rig.engine.start_call()]
    with pytest.raises(ServerFull, match="3 calls"):
        rig.engine.start_call()
    rig.send(0, "1")
    rig.engine.end_call(rig.call)
    rig.call = calls[0]
    assert rig.step(dict.fromkeys(range(64), "1")) == {n: ["1"] for n in range(64)}


def test_a_refused_chunk_changes_nothing(rig):
    rig.step({1: "1"})
    with pytest.raises(TooLarge, match="1025 characters"):
        rig.send(1, "5 " + "1" * 1025)
    assert rig.step({1: "1"}) == {1: ["2"]}
    rig.engine.close(rig.call.streams[1])
    with pytest.raises(BadInput, match="closed"):
        rig.send(1, "1")


def test_only_idle_streams_expire(rig):
    rig.step({1: "1", 2: "1", 3: "1"})
    rig.now = 8
    rig.step({2: "1"})
    rig.now = 11
    rig.send(3, "1")
    rig.engine.expire()
    assert rig.step({2: "1"}) == {1: StreamExpired, 2: ["3"], 3: ["2"]}


@pytest.mark.parametrize("seconds_a_word, words_between", [(0.001, 256), (0.2, 64)])
def test_checkpoints_bound_the_replay_and_come_sooner_for_slow_input(
    rig, seconds_a_word, words_between
):
    rig.model = Model(ModelInfo("sum", 1), bytes(32), RunningTotal(), rig.model.arena)
    stream, saved = rig.engine.open(rig.call, 0, rig.model, StreamConfig(resumable=True)), []
    for words in range(1, 700):
        rig.now += seconds_a_word
        rig.engine.feed(stream, ["1"])
        rig.engine.step()
        saved += [words] * len(rig.engine.collect(rig.call).checkpoints)
    assert saved == list(range(64, 700, words_between))
