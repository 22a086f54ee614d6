"""The steps of "From another language" in docs/resuming.md, on bare gRPC stubs."""

import itertools
import signal

import grpc
import pytest

from fixtures.environment import ROOT
from fixtures.every_task import MODELS, cut, stream_for
from fixtures.large_state import MIB, ONE, publish_total, totals
from fixtures.processes import Server
from fixtures.stubs import Duplex, connect, refusal
from recurra.api.config import StreamConfig
from recurra.catalog.catalog import Catalog
from recurra.client.load import single_request
from recurra.core.errors import BadInput
from recurra.core.limits import Limits
from recurra.engine import cursors
from recurra.engine.engine import Engine
from recurra.kinds.chunks import FLUSH, packed
from recurra.runtime.device import Device
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.tensors import CODEC as TENSOR_CODEC

Text = pb.StreamTextRequest
SENTENCE = "The 🐕 and 𝒳 barked at a cat. "
# Flush-only and empty messages, words, and one so long that a checkpoint falls inside it.
TEXT = [
    *(Text(text=piece) for piece in cut(SENTENCE * 12, 50)),
    Text(flush=True),
    Text(),
    Text(text=SENTENCE * 170, flush=True),
    Text(flush=True),
    Text(words={"words": ["Dogs", "🐕", "bark"] * 300}),
    Text(text="They walked ho"),
    Text(text="me", close=True),
]


@pytest.fixture(scope="module")
def stub():
    with Server(MODELS) as server:
        yield connect(server)


class Steps:
    """All that a client keeps, after these responses. It counts nothing."""

    def __init__(self, responses):
        self.parts, self.checkpoint, arriving = [], b"", []
        for response in responses:
            self.cursor = response.cursor
            if response.HasField("checkpoint"):
                self.parts, self.checkpoint = [], response.checkpoint.data
                self.forget = response.checkpoint.messages
            elif response.HasField("checkpoint_part"):
                arriving.append(part := response.checkpoint_part)
                if part.last:
                    self.parts, self.checkpoint, self.forget = arriving, b"", part.messages
                    arriving = []

    def requests(self, config, messages):
        kind, resume = type(messages[0]), {"checkpoint": self.checkpoint, "cursor": self.cursor}
        parts = [kind(checkpoint_part=part) for part in self.parts]
        return iter([*parts, kind(config=config, resume=resume), *messages[self.forget :]])


def in_turn(method, config, messages):
    """Return the responses, with each message sent once another response has come."""
    call = Duplex(method)
    first = type(messages[0])(config=config)
    return [*map(call.ask, [first, *messages]), *call.call]


def output(responses):
    """The finals, with written text as one string, since it may be cut elsewhere."""
    passages = [one for response in responses for one in getattr(response, "passages", ())]
    fields = [getattr(r, name, ()) for r in responses for name in ("final", "verdicts")]
    finals = [one for field in fields for one in field]
    if finals and isinstance(finals[0], pb.Tensors):
        finals = TENSOR_CODEC.read(finals)
    return finals, "".join(one.text + "¶" * one.done for one in passages)


def check_resumes_after_any_response(method, config, messages):
    responses = in_turn(method, config, messages)
    expected = output(responses)
    assert any(expected)
    for count in range(1, len(responses) + 1, 1 + len(responses) // 24):
        got = responses[:count]
        # The second server is lost too, after two responses.
        call = method(Steps(got).requests(config, messages))
        got += itertools.islice(call, 2)
        call.cancel()
        got += method(Steps(got).requests(config, messages))
        assert output(got) == expected, count
    return responses


def test_text_resumes_after_any_response(stub):
    config = {"model": "tag-raw", "cursors": True}
    responses = check_resumes_after_any_response(stub.StreamText, config, TEXT)
    forgotten = [r.checkpoint.messages for r in responses if r.HasField("checkpoint")]
    assert forgotten[0] == 0 and len(set(forgotten)) > 2


@pytest.mark.parametrize(
    "name", ["translate", "generate", "caption", "transcribe-step", "forecast", "classify-step"]
)
def test_every_kind_of_data_resumes_after_any_response(stub, name):
    audio, chunks = stream_for(name)
    chunks = [*chunks, FLUSH] * (3 if audio else 1)
    method, first = single_request(packed(chunks[0]), False, audio)
    messages = [
        type(first)(flush=True) if one is FLUSH else single_request(packed(one), False, audio)[1]
        for one in chunks
    ]
    config = {"model": name, "cursors": True}
    if audio:
        config["audio"] = {"encoding": pb.ENCODING_PCM16, "sample_rate_hz": audio.rate}
    if name in ("translate", "generate", "caption"):
        config["decoding"] = {"max_tokens": 8}
    check_resumes_after_any_response(
        getattr(stub, method), config, [*messages, type(first)(close=True)]
    )


def test_a_wrong_echo_is_an_error_and_gives_no_output(stub):
    config = {"model": "tag-raw", "cursors": True}
    responses = in_turn(stub.StreamText, config, TEXT)
    saved = [n for n, response in enumerate(responses) if response.checkpoint.messages]

    def refused(steps, messages=TEXT, config=config, **changes):
        vars(steps).update(changes)
        got = []
        code, detail = refusal(
            lambda: got.extend(stub.StreamText(steps.requests(config, messages)))
        )
        assert code == grpc.StatusCode.INVALID_ARGUMENT and not any(output(got))
        return detail

    for at in saved:
        good = responses[: at + 1]
        forget, cursor = Steps(good).forget, good[-1].cursor
        for wrong in forget - 1, forget + 1, 0, len(TEXT):
            assert f"exactly the first {forget}," in refused(Steps(good), forget=wrong)
        altered = [Text(text=one.text.upper() + "x", flush=one.flush) for one in TEXT]
        assert "unchanged" in refused(Steps(good), altered)
        assert "another checkpoint" in refused(Steps(good), cursor=responses[at - 1].cursor)
        assert "another checkpoint" in refused(Steps(good), checkpoint=b"")
    for damaged in b"", cursor[:-1], cursor[:20] + b"\xff" + cursor[21:]:
        assert "damaged" in refused(Steps(good), cursor=damaged)
    assert "set `cursors`" in refused(Steps(good), config={"model": "tag-raw", "resumable": True})
    for first in Text(config=config, text="a"), Text(config=config, resume={"delivered": 1}):
        assert "with `cursors`" in refusal(lambda r=first: list(stub.StreamText(iter([r]))))[1]


def test_a_replay_too_long_to_hold_runs_and_is_still_checked(monkeypatch):
    monkeypatch.setattr(cursors, "MAX_UNCHECKED_REPLAY_COST", 9)
    engine = Engine(Limits())
    model = Catalog(Store(MODELS), Device(), Limits()).get("tag-raw")
    stream = engine.open(engine.start_call(), 0, model, StreamConfig())
    ledger = cursors.Ledger(engine, stream, cursors.Cursor(received=3))
    ledger.feed("nine here", False)
    assert not stream.inbox
    ledger.feed(".", False)
    assert stream.inbox == ["nine here", "."]
    with pytest.raises(BadInput, match="not those that the stream had"):
        ledger.feed("more", False)


def test_a_stream_without_cursors_gets_none(stub):
    responses = in_turn(stub.StreamText, {"model": "tag-raw", "resumable": True}, TEXT)
    assert not any(r.cursor or r.checkpoint.messages for r in responses)


def test_a_cursor_carries_written_text_to_another_precision():
    config = {"model": "en-zh", "cursors": True, "decoding": {"beam": 1}}
    source = "My uncle painted a red umbrella near the river. The teacher will sell some flowers."
    messages = [Text(text=source, close=True)]
    with Server(ROOT / "models") as first, Server(ROOT / "models", "--float") as second:
        responses = in_turn(connect(first).StreamText, config, messages)
        begun = [n for n, r in enumerate(responses) if r.passages and not r.passages[-1].done]
        for at in begun[0], begun[-1]:
            got = responses[: at + 1]
            got += connect(second).StreamText(Steps(got).requests(config, messages))
            assert output(got)[1].count("¶") == 2 and output(got)[1].endswith("¶")


def test_a_checkpoint_in_parts_resumes_with_its_cursor(tmp_path):
    publish_total(tmp_path, 5 * MIB)
    config, one = {"model": "total", "cursors": True}, single_request(packed(ONE), False, None)[1]
    with Server(tmp_path) as server, Server(tmp_path) as other:
        call = Duplex(connect(server).StreamSeries)
        got = list(map(call.ask, [pb.StreamSeriesRequest(config=config), one, one]))
        server.process.send_signal(signal.SIGTERM)
        assert refusal(lambda: got.extend(call.call))[0] == grpc.StatusCode.UNAVAILABLE
        assert (len(Steps(got).parts), Steps(got).forget) == (3, 1)
        for kept in got, got[:-1]:  # without its last part, the checkpoint before it stands
            rest = connect(other).StreamSeries(Steps(kept).requests(config, [one] * 3))
            assert totals(output([*kept, *rest])[0]) == [1, 2, 3]
