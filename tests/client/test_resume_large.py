"""Streams with megabytes of state are checkpointed, cheaply, and survive their server."""

import signal

import grpc
import pytest

from fixtures.environment import ROOT
from fixtures.large_state import MIB, ONE, publish_total, survive_a_kill, totals
from fixtures.processes import Server
from fixtures.results import finals
from fixtures.stubs import Duplex, connect, refusal
from recurra.api.config import StreamConfig
from recurra.catalog.local import Local
from recurra.client import AudioFormat, Client, errors
from recurra.kinds.tensors import Tensors
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.tensors import CODEC as TENSOR_CODEC
from recurra.wire.tensors import write_tensors


def test_a_stream_with_megabytes_of_state_survives_a_kill_and_its_client_stays_small(tmp_path):
    survive_a_kill(tmp_path, 1500)


def test_the_largest_state_resumes_and_a_larger_one_is_refused_as_its_stream_opens(tmp_path):
    publish_total(tmp_path, 32 * MIB + 4)
    publish_total(tmp_path, 32 * MIB)
    with Server(tmp_path, "--max-call-age-s", 0.5) as server, Client(server.address) as client:
        stream = client.open("total")
        for number in range(1, 1000):
            stream.send(ONE)
            assert totals(stream.receive().final) == [number]
            if stream._state.mux.calls_lost and stream._state.replay.position:
                break
        stream.send(ONE)
        assert totals(stream.receive().final) == [number + 1] != [1000]
        with pytest.raises(errors.TooLarge, match=r"33,554,436 bytes of state.*resuming off"):
            client.open("total@1")
        with Client(server.address, resume_timeout_s=0) as unresumed:
            assert totals(finals(unresumed.stream("total@1", [ONE, ONE]))) == [1, 2]


def test_the_documented_steps_resume_a_large_state_within_default_message_limits(tmp_path):
    publish_total(tmp_path, 5 * MIB)
    config, one = {"model": "total@1", "resumable": True}, pb.StreamSeriesRequest()
    write_tensors(Tensors.of(ONE), one.tensors)
    with Server(tmp_path) as server:
        call, rest = Duplex(connect(server).StreamSeries), []
        call.ask(pb.StreamSeriesRequest(config=config))
        call.ask(one)
        server.process.send_signal(signal.SIGTERM)
        assert refusal(lambda: rest.extend(call.call))[0] == grpc.StatusCode.UNAVAILABLE
    parts = [r.checkpoint_part for r in rest if r.HasField("checkpoint_part")]
    assert [part.last for part in parts] == [False, False, True]
    back = [pb.StreamSeriesRequest(checkpoint_part=part) for part in parts]
    resume = pb.StreamSeriesRequest(config=config, resume={"delivered": 1})
    with Server(tmp_path) as server:
        responses = connect(server).StreamSeries(iter([*back, resume, one]))
        assert totals(a for r in responses for a in TENSOR_CODEC.read(r.final)) == [2]
        for requests, message in (
            ([*back[1:], resume], "damaged"),
            (back[:1] * 18, "over the limit"),
        ):
            assert message in refusal(lambda: list(connect(server).StreamSeries(iter(requests))))[1]  # noqa: B023


def test_large_checkpoints_are_spaced_out_and_rotate_among_the_streams(tmp_path):
    publish_total(tmp_path, 4 * MIB)
    local = Local(tmp_path)
    engine, model, saves = local._engine, local._catalog.get("total"), []
    call = engine.start_call()
    streams = [engine.open(call, n, model, StreamConfig(resumable=True)) for n in range(3)]
    for _ in range(150):
        for stream in streams:
            engine.feed(stream, Tensors.of(ONE))
        engine.step()
        saves.append([checkpoint.id for checkpoint in engine.collect(call).checkpoints])
    assert not any(saves[:128])
    assert list(filter(None, saves)) == [[0, 1], [2]]


def test_a_large_checkpoint_waits_for_no_more_than_ten_seconds_of_audio():
    local = Local(ROOT / "models")
    engine, model = local._engine, local._catalog.get("en-speech")
    call = engine.start_call()
    stream = engine.open(call, 0, model, StreamConfig(audio=AudioFormat(16_000), resumable=True))
    stream.save_delay_steps, saved = 128, []  # as for megabytes of state
    for _ in range(10):
        engine.feed(stream, bytes(32_000))
        engine.step()
        saved.append(len(engine.collect(call).checkpoints))
    assert saved == [0] * 9 + [1]
