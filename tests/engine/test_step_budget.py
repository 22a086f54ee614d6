"""Small inputs that ask for much work leave a worker's memory small and its engine steps short."""

import base64
import json
import math
import re
import resource
from collections import Counter
from pathlib import Path

import grpc
import numpy as np
import pytest

from fixtures.audio import raw_audio, tone_audio
from fixtures.environment import ROOT
from fixtures.models import make_tagger, make_untrained
from fixtures.processes import Server
from fixtures.series import measurements
from recurra.api.config import StreamConfig
from recurra.audio import resample
from recurra.audio.framing import Framing
from recurra.audio.pcm import SILENCE
from recurra.catalog.local import Local
from recurra.client import AudioFormat, Client
from recurra.engine.streams import Reply
from recurra.kinds.audio import Audio
from recurra.kinds.chunks import FLUSH, cost
from recurra.kinds.tensors import Tensors
from recurra.runtime.session import Graph
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

MODELS, SPEECH = ROOT / "tests/formats/1", "transcribe-step"
WIDEST = AudioFormat(384_000, "float32", 64)


def peak_megabytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000


def multiplex(server, formats, chunks):
    """Open a stream in each format, send it the chunks, and close it."""
    request = pb.MultiplexRequest()
    for stream, (rate, encoding, channels) in enumerate(formats):
        audio = {"sample_rate_hz": rate, "encoding": f"ENCODING_{encoding.upper()}"}
        config = {"model": SPEECH, "audio": audio | {"channels": channels}}
        request.open.add(config=config, streams=[stream])
        request.streams.extend([stream] * len(chunks))
        request.lengths.extend([0] * len(chunks))
        request.kinds.extend(
            [pb.CHUNK_KIND_FLUSH if chunk is FLUSH else pb.CHUNK_KIND_BYTES for chunk in chunks]
        )
        request.data.extend([chunk for chunk in chunks if chunk is not FLUSH])
    with grpc.insecure_channel(server.address) as channel:
        responses = list(InferenceStub(channel).Multiplex(iter([request])))
    assert [failure for response in responses for failure in response.failures] == []
    assert sum(len(response.closed) for response in responses) == len(formats)


def one_sample_recordings(server):
    with Client(server.address) as client:
        assert len(client.predict_many(SPEECH, [Audio(bytes(256), WIDEST)] * 64)) == 64


def samples_between_flushes(server):
    multiplex(server, [AudioFormat(16_000)] * 16, [bytes(2), FLUSH] * 250)


def opens_at_distinct_rates(server):
    multiplex(server, [WIDEST._replace(rate=384_000 - 100 * n) for n in range(2000)], [])


def samples_at_distinct_rates(server):
    multiplex(server, [AudioFormat(384_000 - 100 * n) for n in range(80)], [bytes(2)])


@pytest.mark.parametrize(
    "send",
    [
        one_sample_recordings,
        samples_between_flushes,
        opens_at_distinct_rates,
        samples_at_distinct_rates,
    ],
)
def test_a_small_request_takes_little_of_a_workers_memory(send):
    with Server(MODELS, "--device", "cpu") as server:
        with Client(server.address) as client:
            client.predict(SPEECH, Audio(bytes(2), AudioFormat(16_000)))
        # So that a failure here does not take the machine with it.
        server.process.rlimit(resource.RLIMIT_AS, [server.process.memory_info().vms + 2**30] * 2)
        before = peak_megabytes(server)
        send(server)
        assert peak_megabytes(server) - before < 100


class Meter:
    """Runs streams on an engine, and keeps the most that any one engine step has done."""

    def __init__(self, store, monkeypatch):
        local = Local(store, device="cpu")
        self.engine, self.catalog, self.call = local._engine, local._catalog, None
        self.step, self.most = Counter(), Counter()
        run, sinc = Graph.run, np.sinc

        def counting_run(graph, outputs, feed):
            results = run(graph, outputs, feed)
            if "x" in feed and "filters" not in feed:
                self.step["network steps"] += math.prod(feed["x"].shape[:2])
                self.step["output bytes"] += sum(result.nbytes for result in results)
            return results

        def counting_sinc(offsets):
            self.step["filter taps"] += offsets.size
            return sinc(offsets)

        monkeypatch.setattr(Graph, "run", counting_run)
        monkeypatch.setattr(np, "sinc", counting_sinc)

    def open(self, name, formats, finals_only=True):
        model, self.call = self.catalog.get(name), self.engine.start_call()
        for number, audio in enumerate(formats):
            self.engine.open(self.call, number, model, StreamConfig(finals_only, audio=audio))

    def send(self, *chunks):
        """Give every stream the chunks. Each gets back exactly the credit that they cost."""
        self.most.clear()
        for stream in self.call.streams.values():
            for chunk in chunks:
                self.engine.feed(stream, chunk)
        credits, self.guessed = Counter(), set()
        while self.engine.has_work:
            self.step.clear()
            self.engine.step()
            while self.call.outbox:
                reply = self.engine.collect(self.call)
                assert isinstance(reply, Reply), reply
                credits.update(dict(zip(reply.ids, reply.costs, strict=True)))
                self.step["finals"] += sum(reply.final.counts)
                self.guessed.update(reply.ids if reply.provisional else ())
            self.most |= self.step
        assert credits == dict.fromkeys(self.call.streams, sum(map(cost, chunks)))
        assert self.call.unanswered == 0
        return self.most


@pytest.fixture
def meter(monkeypatch):
    return Meter(MODELS, monkeypatch)


@pytest.fixture
def meter_of(tmp_path, monkeypatch):
    def make(trained):
        _, bundle = trained
        Store(tmp_path).publish("m", bundle)
        return Meter(tmp_path, monkeypatch)

    return make


@pytest.mark.parametrize(
    "form, chunks",
    [
        (AudioFormat(16_000), [bytes(2), FLUSH] * 40),
        (AudioFormat(4000, "mulaw"), [bytes(65_536)]),
        (AudioFormat(8000, "alaw"), [bytes(160)] * 400),
    ],
    ids=["flushes", "low rate", "one-byte samples"],
)
def test_a_step_takes_about_a_minute_of_audio_however_few_bytes_bring_it(meter, form, chunks):
    meter.open(SPEECH, [form] * 20)
    assert 60 < meter.send(*chunks)["network steps"] * 0.04 < 75


def test_a_step_builds_few_resampling_filters(meter):
    meter.open(SPEECH, [AudioFormat(300_000 - 100 * n) for n in range(20)])
    assert 0 < meter.send(bytes(2), FLUSH)["filter taps"] < 2_000_000


@pytest.mark.parametrize("last", [bytes(640), FLUSH], ids=["window", "flush"])
def test_a_step_runs_few_of_the_windows_that_a_bidirectional_recogniser_holds(meter, last):
    meter.open("transcribe-whole", [AudioFormat(8000)] * 24)
    assert meter.send(bytes(640 * 289))["network steps"] == 0
    assert 0 < meter.send(last)["network steps"] < 2500


def test_a_step_runs_few_of_the_words_that_a_bidirectional_tagger_holds(monkeypatch):
    meter = Meter(ROOT / "models", monkeypatch)
    meter.open("en-pos", [None] * 50, finals_only=False)
    assert 0 < meter.send(["dog"] * 250)["network steps"] < 9000
    assert 0 < meter.send(["dog"])["network steps"] < 9000
    assert len(meter.guessed) == 50
    assert 0 < meter.send(FLUSH)["network steps"] < 9000


def test_a_step_counts_the_look_ahead_that_ends_each_sentence(meter_of):
    meter = meter_of(make_tagger(bidirectional=False, lookahead=8, layers=1))
    meter.open("m", [None] * 16)
    assert 0 < meter.send("a\n" * 500, *["a", FLUSH] * 500)["network steps"] < 33_000


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_step_gives_few_verdicts_on_many_classes(meter_of, bidirectional):
    from recurra.tasks.classify.data import Example

    data = [Example("a dog", str(label)) for label in range(1000)] * 2
    meter = meter_of(make_untrained("classify", data, 0.25, bidirectional=bidirectional))
    meter.open("m", [None] * 64)
    assert 0 < meter.send(*["a", FLUSH] * 10)["finals"] < 300
    assert meter.send("a " * 500)["output bytes"] < 20e6
    assert meter.send(FLUSH)["network steps"] < 9000


def test_a_step_counts_the_rows_of_a_series_however_few_bytes_they_have(meter):
    meter.open("classify_series", [None] * 100)
    rows = Tensors.of({"values": np.zeros((1000, 3), np.float32)})
    assert 0 < meter.send(rows)["network steps"] < 34_000


def test_a_step_makes_few_long_forecasts(meter_of):
    from recurra.tasks.forecast.data import Series

    data = [Series(None, ["a", "b", "u"], [], list(measurements(2000)))]
    meter = meter_of(make_untrained("forecast", data, 0.25, horizon=1024))
    meter.open("m", [None] * 64)
    rows = Tensors.of({"history": np.zeros((64, 3), np.float32)})
    assert 0 < meter.send(rows)["output bytes"] < 20e6


@pytest.mark.parametrize("encoding", SILENCE)
@pytest.mark.parametrize("rate, channels", [(8000, 1), (4000, 3), (22_050, 7)])
def test_silence_that_a_span_leaves_out_gives_the_frames_of_silence_sent(encoding, rate, channels):
    form = AudioFormat(rate, encoding, channels)
    framing, sound = Framing(form, 80), raw_audio(tone_audio(["do"], rate, 0)[::-1], form)
    spans = [sound[: frames * form.frame_bytes] for frames in (1, 40, 441, 900, 400)]
    steps, firsts = [2, 12, 5, 7, 4], [0, 0, 3, 0, 1]
    whole = []
    for span, span_steps, first in zip(spans, steps, firsts, strict=True):
        size = framing.context_bytes + span_steps * framing.step_bytes
        whole.append(((b"" if first else framing.lead()) + span + framing.silence(size))[:size])
    wanted = framing.frames(whole, steps, [1] * 5)
    assert np.array_equal(framing.frames(spans, steps, firsts), wanted)


@pytest.mark.parametrize("form", [AudioFormat(8000, "alaw"), WIDEST], ids=["phone", "widest"])
def test_a_checkpoint_before_the_first_step_is_small_and_may_hold_its_leading_silence(form):
    pipeline, sample = Local(MODELS)._catalog.get(SPEECH).pipeline, bytes(range(8))
    fresh = pipeline.begin(StreamConfig(audio=form))
    codec_state = fresh._replace(position=fresh.position._replace(waiting=sample, origin=7))
    assert len(pipeline.dump_codec_state(codec_state)) < 1000
    assert pipeline.parse_codec_state(pipeline.dump_codec_state(codec_state), fresh) == codec_state
    lead = SILENCE[form.encoding] * form.channels * {8000: 160, 384_000: 9600}[form.rate]
    written_out = json.dumps([base64.urlsafe_b64encode(lead + sample).decode(), 7, 0, "", None])
    assert pipeline.parse_codec_state(written_out.encode(), fresh) == codec_state


def test_a_chunk_within_a_slices_cost_is_answered_whole_however_much_work_it_is():
    local, chunk = Local(MODELS), bytes(32 * 2048)
    engine, config = local._engine, StreamConfig(audio=AudioFormat(4000, "mulaw"))
    stream = engine.open(engine.start_call(), 0, local._catalog.get(SPEECH), config)
    for _ in range(2):
        engine.feed(stream, chunk)
    engine.step()
    assert stream.position == cost(chunk)


def test_the_filters_in_use_stay_cached_while_others_come_and_go():
    for other in range(3000, 3020):
        for hop in (441, other):
            resample.resample(np.zeros(1, np.float32), hop, 80)
        assert resample.taps_to_build(441, 80) == 0
    assert resample.taps_to_build(3000, 80) == 2 * 3000 * 80
