"""Every row of `docs/limits.md` is driven to its limit, and then one past it."""

import asyncio
import inspect
import io
import json
import math
import os
import random
import re
import struct
import time
import zipfile
import zlib
from contextlib import ExitStack, closing
from functools import partial
from itertools import combinations, islice
from pathlib import Path

import fsspec.asyn
import grpc
import numpy as np
import PIL.Image
import pytest

from fixtures.bare_stream import OPENED, BareStream
from fixtures.environment import ROOT
from fixtures.http import fetch
from fixtures.processes import Server, eventually
from fixtures.running_total import RunningTotal
from fixtures.text import column_text
from fixtures.web import TEXT, read, serving
from recurra import tasks
from recurra.api.config import StreamConfig
from recurra.api.model_info import ModelInfo
from recurra.audio.utterances import MAX_UTTERANCE_STEPS, Clock
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import Local
from recurra.cli import serve, trainer
from recurra.client import (
    AsyncClient,
    Audio,
    AudioFormat,
    Boundary,
    Client,
    Decoding,
    Image,
    JobSpec,
    StepInput,
    Tensors,
    Trainer,
    errors,
    mux,
    stream_state,
)
from recurra.core import limits
from recurra.core.limits import Limits
from recurra.engine import checkpointing, step_call, step_state, streams
from recurra.engine.cursors import Cursor, Ledger
from recurra.engine.engine import Engine
from recurra.engine.predict import make_ready, predicting
from recurra.export.outside import reading
from recurra.export.sherpa import sources
from recurra.inference.driver import Driver
from recurra.inference.multiplex import MultiplexHandler
from recurra.inference.single import TextHandler
from recurra.io import downloads
from recurra.kinds import audio, tensors
from recurra.kinds.chunks import cost
from recurra.pipelines import documents
from recurra.recipes import text as text_recipe
from recurra.runtime.arena import Arena
from recurra.runtime.device import Device
from recurra.series import tables
from recurra.store.store import Store
from recurra.tasks.caption import pixels
from recurra.tasks.classify import data as classify_data
from recurra.tasks.forecast import backbones
from recurra.tasks.forecast import pipeline as forecast
from recurra.tasks.generate import lines
from recurra.tasks.graph import features
from recurra.tasks.graph import training as graph
from recurra.tasks.tag import segmenter
from recurra.tasks.tree import training as tree
from recurra.trainables import classifier as classify
from recurra.training.plan import CHECKPOINT_FILE
from recurra.training.service import queue, runner, runs, uploads
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.web.bodies import read_pieces
from recurra.wire.status import error_of, status_of
from recurra.wire.tensors import checked

MODELS, RECOGNISER = ROOT / "tests/formats/1", "transcribe-step"
PAGE = (ROOT / "docs/limits.md").read_text()
TRAINING_PAGE = PAGE[PAGE.index("## Training") :]
ROWS = re.findall(r"^\| (.+?) \| ([\d,]*\d)[^|]*\|(.*)", PAGE, re.MULTILINE)
VALUES = {row: int(value.replace(",", "")) for row, value, _ in ROWS}
STATUSES = {row: named[1] for row, _, past in ROWS if (named := re.search("`([A-Z_]+)`", past))}
UPLOAD_BYTES = 10_000  # stands in for the default of `--max-upload-gb`


def default(task, key):
    return getattr(tasks.get(task).recipe_class(), key)


def option(module, name):
    return inspect.signature(module.command).parameters[name].default


def png(width):
    PIL.Image.new("1", (width, 1)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def model_with_state(size):
    """A running total whose recurrent state is the fewest floats that fill `size` bytes."""
    return streams.Model(ModelInfo("sum", 1), bytes(32), RunningTotal(), Arena(2, -(-size // 4)))


class Peer:
    """The gRPC context of a client that sends some requests, and then stays quiet."""

    def __init__(self, *requests):
        self.unread = list(requests)

    async def read(self):
        return self.unread.pop(0) if self.unread else await asyncio.Future()

    async def write(self, response):
        pass


class Rig:
    """Each method takes a size, and drives the product with that much."""

    def __init__(self, server, trainer, folder):
        self.address, self.http_url = server.address, server.http_url
        self.trainer, self.folder = trainer, folder
        self.local, self.starters = Local(MODELS), Local(ROOT / "models")
        self.catalog = Catalog(Store(MODELS), Device(), Limits())
        self.tagger = self.catalog.get("tag-step")

    def lowered(self, module, name, size, work, to=10):
        """For a limit too large to reach here. `work` takes a size as far from the lowered one."""
        over = size - getattr(module, name)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, name, to)
            work(to + over)

    def moved(self, module, name, size, work, needs):
        """For `work` that `needs` a fixed amount. The limit is moved to as far from that."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(module, name, needs - (size - getattr(module, name)))
            work()

    def file_of(self, size):
        (path := self.folder / "bytes").write_bytes(bytes(size))
        return str(path)

    # A worker, with its default limits and a clock that the test moves.

    def open_streams(self, size):
        engine, config = Engine(Limits()), StreamConfig()
        call = engine.start_call()
        try:
            for number in range(size):
                engine.open(call, number, self.tagger, config)
        finally:
            engine.end_call(call)

    def open_calls(self, size):
        engine = Engine(Limits())
        for _ in range(size):
            engine.start_call()

    def predict_inputs(self, size):
        engine = Engine(Limits())
        with ExitStack() as requests:
            for done in range(0, size, 1000):
                inputs = ["a"] * min(1000, size - done)
                requests.enter_context(predicting(engine, self.tagger, inputs, Decoding()))

    def quiet_stream(self, seconds):
        now = 0
        engine = Engine(Limits(), lambda: now)
        engine.open(call := engine.start_call(), 0, self.tagger, StreamConfig())
        now = seconds
        engine.expire()
        engine.end_call(call)
        if call.outbox:
            raise call.outbox[0].error

    def on_a_call(self, kind, peer, act):
        """Run a call's handler beside an engine that takes no steps, and raise what ends it."""

        async def run():
            driver, started = Driver(self.catalog), asyncio.get_running_loop().time()
            driver.schedule_step = lambda *_: None
            handler = asyncio.create_task(kind.handle(driver, peer))
            await asyncio.wait([handler], timeout=0.02)
            act(*driver.handlers, started)
            if (await asyncio.wait([handler], timeout=0.02))[0]:
                handler.result()

        asyncio.run(run())

    def quiet_call(self, seconds):
        def wait(handler, _):
            for now in (0, seconds):
                handler.expire(now, handler.engine.limits.idle_timeout_s)

        self.on_a_call(MultiplexHandler, Peer(), wait)

    def old_call(self, seconds):
        opens = [{"config": {"model": "tag-step", "resumable": True}, "streams": [0]}]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(random, "uniform", lambda low, high: (low + high) / 2)
            peer = Peer(pb.MultiplexRequest(open=opens))
            self.on_a_call(
                MultiplexHandler,
                peer,
                lambda handler, started: handler.housekeep(started + seconds),
            )

    def stops_reading(self, size):
        first = pb.StreamTextRequest(config={"model": "tag-step"}, text=" " * (size - 1))
        self.on_a_call(
            TextHandler, peer := Peer(first, pb.StreamTextRequest(text=" ")), lambda *_: 0
        )
        return bool(peer.unread)

    # Resuming.

    def runs_replay(self, size):
        engine = Engine(Limits())
        stream = engine.open(engine.start_call(), 0, self.tagger, StreamConfig())
        Ledger(engine, stream, Cursor(received=2)).feed(" " * size, False)
        return bool(stream.inbox)

    def state_bytes(self, size):
        engine = Engine(Limits())
        model = model_with_state(size)
        engine.open(engine.start_call(), 0, model, StreamConfig(resumable=True))

    def resume_from(self, model, size):
        """Resume from a true checkpoint, whose JSON is padded to make `size` bytes in all."""
        engine, config = Engine(Limits()), StreamConfig(resumable=True)
        stream = engine.open(call := engine.start_call(), 0, model, config)
        body = checkpointing.save([stream])[0].data[4:].ljust(size - 4)
        try:
            engine.resume(call, 1, model, config, struct.pack("<I", zlib.crc32(body)) + body, 0)
        finally:
            engine.end_call(call)

    def step_state_bytes(self, size):
        """Step from a true state, whose JSON is padded to make `size` bytes in all."""
        state = self.local.step("tag-step").state
        at = len(step_state.prefix_of("tag-step", None))
        body = state[at + 4 :].ljust(size - at - 4)
        state = state[:at] + struct.pack("<I", zlib.crc32(body)) + body
        (output,) = self.ask(
            "Step", pb.StepRequest(model="tag-step", inputs=[{"state": state}])
        ).outputs
        if output.HasField("failure"):
            raise error_of(output.failure.code, output.failure.message)

    def step_response_bytes(self, size):
        models = [model_with_state(min(2**20, size - at)) for at in range(0, size, 2**20)]
        keys = [step_call.Key(StepInput(close=True), model, None) for model in models]
        step_call.step_now(Engine(Limits()), keys, Decoding())

    def checkpoint_bytes(self, size):
        self.resume_from(model_with_state(limits.MAX_STATE_BYTES), size)

    def checkpoint_parts_bytes(self, size):
        most = limits.MAX_WHOLE_CHECKPOINT_BYTES
        parts = [pb.CheckpointPart(data=bytes(min(most, size - at))) for at in range(0, size, most)]
        self.ask("Multiplex", (pb.MultiplexRequest(checkpoint_part=part) for part in parts))

    def sends_parts(self, size):
        reply = streams.NO_NEWS._replace(checkpoints=[streams.Checkpoint(0, 0, bytes(size))])
        sent = []
        self.on_a_call(
            MultiplexHandler, Peer(), lambda handler, _: sent.extend(handler.responses(reply))
        )
        return any(response.HasField("checkpoint_part") for response in sent)

    def replay(self, size, unit):
        """Lose a server that answered `size` of cost, and one more chunk, with no checkpoint."""
        call = mux.Mux(tuple, 30)
        stream = BareStream(call, "m", StreamConfig())
        call.receive(OPENED)
        call.requests.put = lambda *_: None  # no connection takes what it writes
        count, rest = divmod(size, limits.STREAM_CREDIT)
        for chunk in filter(None, [unit * limits.STREAM_CREDIT] * count + [unit * rest, unit]):
            assert not stream.try_send([(chunk, cost(chunk))])
            answer = {"streams": [1], "credits": [cost(chunk)], "final": {"counts": [0]}}
            call.receive(pb.MultiplexResponse(**answer))
            stream.take_update()
        call.call_lost(errors.Unavailable("gone"))
        if stream.error:
            raise stream.error

    def servers_tried(self, count):
        call = mux.Mux(tuple, 30)
        stream = BareStream(call, "m", StreamConfig())
        stream.try_send([("a", 1)])
        for _ in range(count - 1):
            call.receive(OPENED)
            call.call_lost(errors.Unavailable("gone"))
        if stream.error:
            raise stream.error

    # Messages, to a real server.

    def ask(self, method, request):
        with grpc.insecure_channel(self.address) as channel:
            answer = getattr(InferenceStub(channel), method)(request)
            for response in () if method in ("Predict", "Step") else answer:
                for failure in response.failures:
                    raise error_of(failure.code, failure.message)
            return answer

    def request_bytes(self, size):
        request = pb.PredictRequest(model="tag-step")
        request.MergeFromString(
            b"\x7a"
            + bytes(
                [0x80 | (n := size - 15) & 127, 0x80 | n >> 7 & 127, 0x80 | n >> 14 & 127, n >> 21]
            )
            + bytes(n)
        )
        assert request.ByteSize() == size
        self.ask("Predict", request)

    def entries(self, size):
        columns = {
            "streams": [1] * size,
            "kinds": [pb.CHUNK_KIND_CANCEL] * size,
            "lengths": [0] * size,
        }
        self.ask("Multiplex", iter([pb.MultiplexRequest(**columns)]))

    def credit(self, size):
        request = pb.MultiplexRequest(streams=[0], kinds=[pb.CHUNK_KIND_TEXT], lengths=[1])
        request.strings.append(" " * size)
        request.open.add(config={"model": "tag-step"}, streams=[0])
        self.ask("Multiplex", iter([request]))

    def wait_for_credit(self, seconds):
        """Send to a stream with no credit left, and read it once the loop's clock has moved on."""

        async def run():
            loop = asyncio.get_running_loop()
            async with AsyncClient(self.address) as client:
                stream = await client.open("tag-step")
                await stream.send(" " * limits.STREAM_CREDIT)
                now = loop.time()
                with pytest.MonkeyPatch.context() as patch:
                    patch.setattr(loop, "time", lambda: now)
                    sending = asyncio.create_task(stream.send(" "))
                    for passed in (0, seconds - 0.5, 0, 0):
                        now += passed
                        await asyncio.sleep(0)
                    if not sending.done():
                        await stream.receive()
                    await sending

        asyncio.run(run())

    def tensor_bytes(self, size):
        x = {"name": "x", "dtype": "float32", "shape": [(size - 8) // 4]}
        chunk = {"specs": [{"name": "row", "dtype": "int64"}, x], "data": bytes(size)}
        self.ask("Predict", pb.PredictRequest(model="imported", inputs=[{"tensors": chunk}]))

    # HTTP.

    def post(self, name, body, content_type):
        answer = fetch(f"{self.http_url}/v1/models/{name}/predict", body, content_type)
        if error := answer.json.get("error"):
            raise getattr(errors, error["code"])(error["message"])

    def read_body(self, size):
        pieces = [b"", bytes(size)]
        asyncio.run(read_pieces(lambda: asyncio.sleep(0.01, pieces.pop()), size))

    # Models.

    def with_(self, name, **decoding):
        data = {RECOGNISER: Audio(b""), "caption": Image(png(8))}.get(name, "")
        self.local.predict(name, data, decoding=Decoding(**decoding))

    def splits_word(self, local, name, size):
        return len(local.predict(name, "a" * size).tokens) > 1

    def splits(self, local, name, data, **decoding):
        items = local.predict(name, data, decoding=Decoding(**decoding)).items
        return Boundary.FORCED in [item.boundary for item in items]

    def recording_seconds(self, size):
        form = AudioFormat(4000, "mulaw")
        make_ready([Audio(bytes(4000 * seconds), form) for seconds in (1000, size - 1000)])

    def recording_samples(self, size):
        count, rest = divmod(size, 2**22)
        wide = Audio(bytes(2**22), AudioFormat(48_000, "mulaw", 64))
        make_ready([wide] * count + [Audio(bytes(rest), AudioFormat(48_000, "mulaw"))])

    def ends_utterance(self, steps):
        pipeline, finals = self.catalog.get(RECOGNISER).pipeline, []
        sounds = [(step, 0.0, [(1.0, pipeline._search._units.spell("a"))]) for step in range(steps)]
        decoder = pipeline.begin(StreamConfig(audio=AudioFormat(8000))).decoder
        decoder.decode(None, sounds, None, Clock(0, 0.04, math.inf), finals)
        return finals[0].forced

    def rows(self, name, count):
        """On a model loaded afresh, since one remembers the shapes that it has accepted."""
        Local(MODELS).predict(name, {"values": np.zeros((count, 3))})

    def graph(self, nodes=2, edges=1, chars=0):
        expected = json.loads((MODELS / "expected.json").read_text("utf-8"))
        given = json.loads(expected["others"]["graph"][0])
        pairs = islice(combinations(range(nodes), 2), edges)
        given["nodes"] = [given["nodes"][0] | {"id": number} for number in range(nodes)]
        given["edges"] = [given["edges"][0] | {"source": a, "target": b} for a, b in pairs]
        self.local.predict("graph", json.dumps(given).ljust(chars))

    def unanswered(self, size):
        with closing(self.local.stream("tree", ["a".ljust(5)])) as unfinished:
            next(unfinished)
            self.local.predict("tree", "a".ljust(size - 5))

    # Training and importing.

    def prepare(self, task, text, **values):
        (path := self.folder / "file").write_text(text)
        data = tasks.get(task)
        recipe = data.recipe_class(**values)
        examples = data.read_examples(str(path), recipe)
        recipe, examples, _ = data.fit_preprocessing(recipe, examples, examples)
        data.make_trainable(recipe, examples, examples, None)

    def graphs(self, classes, width):
        text = '{"graph": {"y": %d}, "nodes": [{"id": 0, "x": %s}], "edges": []}\n'
        self.prepare("graph", "".join(text % (n, [0] * (width - 1)) for n in range(classes)))

    def jobs(self, size):
        plan = queue.Plan(upload="", train="", dev="", recipe={}, base="", promote=True, key="")
        with closing(queue.Queue(":memory:")) as jobs:
            for _ in range(size):
                jobs.add("tag", "m", plan)

    def vectors(self, width):
        (path := self.folder / "vectors").write_text("a" + " 0.5" * width)
        text_recipe.TextRecipe(vectors=str(path)).resolved()

    def upload(self, size):
        draft, folder = uploads.PartialUpload(self.folder, 100), random.random()
        for number in range(size):
            draft.add(f"{folder}/{number}", b"")
        draft.close()

    def upload_gigabytes(self, size):
        with Trainer(self.trainer.address) as client:
            client.upload(
                [("a", bytes(UPLOAD_BYTES + size - int(option(trainer, "max_upload_gb"))))]
            )

    def drops_run(self, days):
        kept = runs.Runs(self.folder / "runs")
        (path := kept.folder(1) / "m" / CHECKPOINT_FILE).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        os.utime(path, (time.time() - (days * 24 - 1) * 3600,) * 2)
        return not kept.is_worth_keeping(1)

    def stalled_download(self, seconds):
        """Before it sends the body, the server moves the clock of the reader's event loop."""
        loop = fsspec.asyn.get_loop()
        now = loop.time()

        class Stalling(list):
            def __iter__(self):
                nonlocal now
                for passed in (0, 0, 0, seconds - 0.5, 0):
                    now += passed
                    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()
                yield TEXT

        with pytest.MonkeyPatch.context() as patch, serving() as web:
            patch.setenv("no_proxy", "*")
            patch.setattr(loop, "time", lambda: now)
            web.files["/a"] = Stalling()
            assert read(f"{web.url}/a") == TEXT

    def gives_up(self, tries):
        """Whether a job whose process dies each time fails before it has had that many."""
        endless, killed = ["epochs=100000", "patience=100000"], set(self.trainer.process.children())
        with Trainer(self.trainer.address) as client:
            job = client.submit(JobSpec("tag", "m", "train.txt", overrides=endless))

            def failure():
                return next(one.error for one in client.jobs() if one.id == job.id)

            def started():
                return set(self.trainer.process.children()) - killed

            for _ in range(tries):
                eventually(lambda: started() or failure())
                if error := failure():
                    return f"died {tries - 1} times" in error
                (process,) = started()
                process.kill()
                killed.add(process)
            eventually(failure)
        return False

    def sensitivities(self, size):
        work = partial(
            self.prepare, "forecast", "y\n" + "1\n2\n" * 9, cell="rnn", adapt=True, hidden=4
        )
        self.moved(backbones, "MOST_SENSITIVITIES", size, work, needs=4 * 4 * (3 + 4 + 1))

    def model_bytes(self, size):
        path = MODELS / "imported/1/step.onnx"
        work = partial(reading.read_model, str(path))
        self.moved(reading, "_MAX_BYTES", size, work, needs=path.stat().st_size)

    def archive(self, limit, size):
        with zipfile.ZipFile(path := self.folder / "model.zip", "w") as archive:
            archive.writestr("a", b"1")
            archive.writestr("b", b"2")

        def work():
            with sources.listed(str(path)):
                pass

        self.moved(sources, limit, size, work, needs=2)

    def folder_files(self, size):
        folder = MODELS / "imported/1"
        self.moved(sources, "MAX_FILES", size, partial(sources._in_folder, folder), needs=2)


# Each row's value in the code, and the ways to reach it. Past the limit, these raise its error.
REFUSED = {
    "Open streams": (option(serve, "max_streams"), Rig.open_streams),
    "Open calls": (option(serve, "max_calls"), Rig.open_calls),
    "`Predict` inputs in progress": (option(serve, "max_predict_inputs"), Rig.predict_inputs),
    "Seconds that a stream, or a call with none, is quiet": (option(serve, "idle_timeout_s"), Rig.quiet_stream, Rig.quiet_call),
    "Seconds that a resumable call lasts": (option(serve, "max_call_age_s"), Rig.old_call),
    "Bytes of a body, once it is decompressed": (limits.MAX_MESSAGE_BYTES, lambda r, n: r.post("tag-step", b'{"text": "a"}'.ljust(n), "application/json")),
    "Bytes of a body for a model of audio or images": (limits.MAX_MEDIA_BODY_BYTES, lambda r, n: r.post("caption", png(8).ljust(n), "image/png")),
    "Bytes of all the bodies over 64 KiB that one worker holds": (limits.MAX_HELD_BODY_BYTES, lambda r, n: r.lowered(limits, "MAX_HELD_BODY_BYTES", n, r.read_body, to=100_000)),
    "Seconds that a body pauses": (limits.BODY_TIMEOUT_S, lambda r, n: r.moved(limits, "BODY_TIMEOUT_S", n, lambda: r.read_body(1), needs=1)),
    "Bytes of a request": (limits.MAX_MESSAGE_BYTES, Rig.request_bytes),
    "Inputs of one `Predict`": (limits.MAX_PREDICT_INPUTS, lambda r, n: r.ask("Predict", pb.PredictRequest(model="tag-step", inputs=[{"text": "a"}] * n)), lambda r, n: r.ask("Step", pb.StepRequest(model="tag-step", inputs=[{"text": "a"}] * n))),
    "Opens and chunks of one `Multiplex` message": (limits.MAX_MESSAGE_ENTRIES, Rig.entries),
    "A multiplexed stream's unanswered cost (its credit)": (limits.STREAM_CREDIT, Rig.credit),
    "Seconds that the Python client's `send` waits for credit": (stream_state.SEND_TIMEOUT_S, Rig.wait_for_credit),
    "Bytes of a resumable stream's recurrent state": (limits.MAX_STATE_BYTES, Rig.state_bytes),
    "Bytes of a checkpoint": (limits.MAX_CHECKPOINT_BYTES, Rig.checkpoint_bytes, Rig.checkpoint_parts_bytes),
    "Bytes of a checkpoint beside its recurrent state": (limits.MAX_CHECKPOINT_EXTRA_BYTES, lambda r, n: r.resume_from(r.tagger, r.tagger.state_bytes + n)),
    "Bytes of a key's state": (limits.MAX_STEP_STATE_BYTES, Rig.step_state_bytes),
    "Bytes of the recurrent states of one request's keys": (limits.MAX_STEP_RESPONSE_BYTES, Rig.step_response_bytes),
    "Cost of the audio, images or tensors kept to replay": (limits.MAX_REPLAY_BYTES_COST, lambda r, n: r.replay(n, bytes(32))),
    "Cost of the text kept to replay": (limits.MAX_REPLAY_TEXT_COST, lambda r, n: r.replay(n, "a")),
    "Servers in a row that a stream's unanswered input is sent to": (stream_state._MOST_SERVERS_LOST, Rig.servers_tried),
    "Code points of a ready word, or of a leaf": (limits.MAX_WORD_CHARS, lambda r, n: r.local.predict("tag-step", ["a" * n]), lambda r, n: r.local.predict("tree", f"(S {'a' * n})")),
    "`beam`, and `alternatives`": (limits.MAX_BEAM, lambda r, n: r.with_("translate", beam=n), lambda r, n: r.with_("translate", alternatives=n)),
    "`max_tokens` of a translation or caption": (limits.MAX_SENTENCE_TOKENS, lambda r, n: r.with_("translate", max_tokens=n), lambda r, n: r.with_("caption", max_tokens=n)),
    "`max_tokens` after a prompt": (limits.MAX_OUTPUT_TOKENS, lambda r, n: r.with_("generate", max_tokens=n)),
    "`temperature`": (limits.MAX_TEMPERATURE, lambda r, n: r.with_("generate", temperature=n)),
    "`stop` strings": (limits.MAX_STOPS, lambda r, n: r.with_("generate", stop=["a"] * n)),
    "Seconds of the recordings of one `Predict`": (limits.MAX_RECORDING_S, Rig.recording_seconds),
    "Samples of those, in all channels": (limits.MAX_RECORDING_SAMPLES, Rig.recording_samples),
    "Bytes of a recording's file": (limits.MAX_RECORDING_BYTES, lambda r, n: r.lowered(audio, "MAX_RECORDING_BYTES", n, lambda m: Audio.read(r.file_of(m)))),
    "Samples a second": (limits.MAX_SAMPLE_RATE, lambda r, n: r.local.predict(RECOGNISER, Audio(b"", AudioFormat(n))), lambda r, n: r.local.predict(RECOGNISER, Audio(b"", AudioFormat(4000 - (n - 384_000))))),
    "Channels": (limits.MAX_CHANNELS, lambda r, n: r.local.predict(RECOGNISER, Audio(b"", AudioFormat(8000, channels=n)))),
    "`phrases`": (limits.MAX_PHRASES, lambda r, n: r.with_(RECOGNISER, phrases=["do"] * n)),
    "Words of `vocabulary`": (limits.MAX_VOCABULARY_WORDS, lambda r, n: r.with_(RECOGNISER, vocabulary=["do"] * n)),
    "Code points of a phrase, word or stop string": (limits.MAX_PHRASE_CHARS, lambda r, n: r.with_("generate", stop=["a" * n]), lambda r, n: r.with_(RECOGNISER, phrases=["do".ljust(n)]), lambda r, n: r.with_(RECOGNISER, vocabulary=["do".ljust(n)])),
    "Code points of all the phrases, or all the words": (limits.MAX_LIST_CHARS, lambda r, n: r.with_(RECOGNISER, vocabulary=["do".ljust(50)] * 1999 + ["do".ljust(n - 99_950)])),
    "`boost`": (limits.MAX_BOOST, lambda r, n: r.with_(RECOGNISER, phrases=["do"], boost=n)),
    "Bytes of a chunk of tensors": (limits.MAX_TENSORS_BYTES, Rig.tensor_bytes),
    "Tensors in a chunk": (tensors._MAX_TENSORS, lambda _, n: checked(Tensors.of(dict.fromkeys(map(str, range(n)), b"a"))), lambda _, n: checked(Tensors.of({"x": np.zeros([1] * (16 + n - 256))}))),
    "Bytes of the forecasts that answer one chunk": (limits.MAX_ANSWERS_BYTES, lambda r, n: r.moved(forecast, "MAX_ANSWERS_BYTES", n, lambda: r.rows("forecast", 10), needs=10 * 7 * 8)),
    "Rows of a chunk to classify": (limits.MAX_CLASSIFIED_ROWS, lambda r, n: r.rows("classify_series", n)),
    "Code points of a tree": (limits.MAX_TREE_CHARS, lambda r, n: r.local.predict("tree", "a".ljust(n))),
    "Nodes of a tree": (limits.MAX_TREE_NODES, lambda r, n: r.local.predict("tree", f"(S{' a' * (n - 1)})")),
    "Depth of a tree": (limits.MAX_TREE_DEPTH, lambda r, n: r.local.predict("tree", "(S " * n + "a b" + ")" * n)),
    "Code points of a graph": (limits.MAX_GRAPH_CHARS, lambda r, n: r.graph(chars=n)),
    "Nodes of a graph": (limits.MAX_GRAPH_NODES, lambda r, n: r.graph(nodes=n)),
    "Edges of a graph": (limits.MAX_GRAPH_EDGES, lambda r, n: r.graph(nodes=500, edges=n)),
    "Bytes of an image": (limits.MAX_IMAGE_BYTES, lambda r, n: r.local.predict("caption", Image(png(8).ljust(n)))),
    "Pixels of an image": (limits.MAX_IMAGE_PIXELS, lambda _, n: pixels.opened(png(n)), lambda r, n: r.lowered(pixels, "MAX_IMAGE_PIXELS", n, lambda m: r.local.predict("caption", Image(png(m))))),
    "Size of all of these that one model holds unanswered": (limits.MAX_UNANSWERED_SIZE, lambda r, n: r.lowered(documents, "MAX_UNANSWERED_SIZE", n, r.unanswered)),
    "Gigabytes of an upload": (option(trainer, "max_upload_gb"), Rig.upload_gigabytes),
    "Files of an upload": (uploads._MAX_FILES, lambda r, n: r.lowered(uploads, "_MAX_FILES", n, r.upload)),
    "Unfinished jobs": (queue._MAX_UNFINISHED, lambda r, n: r.lowered(queue, "_MAX_UNFINISHED", n, r.jobs)),
    "Seconds that a download brings nothing": (downloads.STALL_LIMIT_S, Rig.stalled_download),
    "Classes of a classifier": (classify._MAX_CLASSES, lambda r, n: r.prepare("classify", "text,label\n" + "".join(f"a,c{label}\n" for label in range(n)) * 2)),
    "Code points of a class's name": (classify_data._MAX_LABEL_CHARS, lambda r, n: r.prepare("classify", f"text,label\na,b\nc,{'d' * n}")),
    "Labels of trees": (tree._MAX_LABELS, lambda r, n: r.prepare("tree", "\n".join(f"({label} a)" for label in range(n)))),
    "Classes of graphs or nodes": (graph._MAX_CLASSES, lambda r, n: r.graphs(n, 2)),
    "Features of a node or edge": (features._MAX_FEATURES, lambda r, n: r.graphs(2, n)),
    "Columns of a series": (tables._MOST_COLUMNS, lambda r, n: r.prepare("forecast", "".join(",".join([str(row)] * n) + "\n" for row in range(4)))),
    "Sensitivities of a model that adapts": (backbones.MOST_SENSITIVITIES, Rig.sensitivities),
    "Width of word vectors": (text_recipe._MAX_WIDTH, Rig.vectors),
    "Bytes of an imported model": (reading._MAX_BYTES, Rig.model_bytes),
    "Files of a recogniser's folder or archive": (sources.MAX_FILES, Rig.folder_files, lambda r, n: r.archive("MAX_FILES", n)),
    "Bytes that a recogniser's archive unpacks to": (sources.MAX_UNPACKED_BYTES, lambda r, n: r.archive("MAX_UNPACKED_BYTES", n)),
}  # fmt: skip
# These say whether the product did what the page says that it does past the limit.
HANDLED = {
    "A call's unanswered cost": (streams._MAX_UNANSWERED, Rig.stops_reading),
    "Cost of a replay that waits to be checked against its cursor": (limits.MAX_UNCHECKED_REPLAY_COST, Rig.runs_replay),
    "Bytes of a checkpoint in one message": (limits.MAX_WHOLE_CHECKPOINT_BYTES, Rig.sends_parts),
    "Code points of a word that a learned segmenter splits off": (segmenter.LONGEST_WORD, lambda r, n: r.splits_word(r.starters, "en-pos", n)),
    "Letters in a row that a tagger without one keeps together": (64, lambda r, n: r.splits_word(r.local, "tag-step", n), lambda r, n: r.splits_word(r.local, "tag-whole", n)),
    "Words of a bidirectional tagger's sentence": (default("tag", "max_sentence_tokens"), lambda r, n: r.splits(r.starters, "en-pos", ["dog"] * n)),
    "Pieces of a sentence to translate": (default("translate", "max_sentence_pieces"), lambda r, n: r.splits(r.starters, "en-zh", "the " * n, max_tokens=1)),
    "Code points of a line to score": (lines.LONGEST, lambda r, n: r.splits(r.local, "generate", "x" * n, score_only=True)),
    "Steps of 40 ms in an utterance": (MAX_UTTERANCE_STEPS, Rig.ends_utterance),
    "Days that a failed job's run is kept for `recurra jobs retry`, and then deleted": (runs._KEPT_S / (24 * 3600), Rig.drops_run),
    "Deaths of one job's process": (runner._MAX_CRASHES, Rig.gives_up),
}  # fmt: skip


def cases(table):
    return [
        pytest.param(row, drive, id=f"{row}-{number}")
        for row, (_, *drives) in table.items()
        for number, drive in enumerate(drives)
    ]


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "train.txt").write_text(column_text(20))
    options = "--state", folder / "state", "--data", folder, "--max-upload-gb", UPLOAD_BYTES / 1e9
    with (
        Server(MODELS, http=True) as server,
        Server(folder / "models", *options, service="trainer") as training,
    ):
        yield Rig(server, training, folder)


def test_every_row_has_the_codes_value_and_a_case_that_drives_it():
    table = REFUSED | HANDLED
    assert {row: value for row, (value, *drives) in table.items() if drives} == VALUES
    assert len(ROWS) == len(re.findall(r"^\| (?!Limit |---)", PAGE, re.MULTILINE))


def test_every_limit_of_the_protocol_has_a_row():
    source = Path(__file__).read_text()
    names = {name for name in dir(limits) if name.startswith("MAX_")}
    assert names - set(re.findall(r": \(limits\.(MAX_\w+),", source)) == set()


@pytest.mark.parametrize("row, drive", cases(REFUSED))
def test_the_limit_is_allowed_and_one_more_gets_the_documented_error(rig, row, drive):
    drive(rig, VALUES[row])
    with pytest.raises((errors.RecurraError, grpc.RpcError)) as caught:
        drive(rig, VALUES[row] + 1)
    error = caught.value
    if f"| {row} |" in TRAINING_PAGE:
        assert isinstance(error, errors.BadInput | errors.TooLarge | errors.ServerFull)
        assert re.search(r"\d", str(error))
    else:
        status = error.code() if isinstance(error, grpc.RpcError) else status_of(error)[0]
        assert status.name == STATUSES.get(row, "OUT_OF_RANGE")


@pytest.mark.parametrize("row, drive", cases(HANDLED))
def test_the_limit_is_left_alone_and_one_more_is_handled_as_documented(rig, row, drive):
    assert [drive(rig, VALUES[row]), drive(rig, VALUES[row] + 1)] == [False, True]


def test_a_predict_past_the_cap_is_refused_and_leaves_room():
    with Server(MODELS, "--max-predict-inputs", 2) as server, Client(server.address) as client:
        with pytest.raises(errors.ServerFull, match="2 Predict inputs"):
            client.predict_many("tag-step", ["a"] * 3)
        assert len(client.predict_many("tag-step", ["a"] * 2)) == 2


@pytest.mark.parametrize("name", ["tag-raw", "tag-step", "tag-whole"])
def test_text_with_no_spaces_is_split_and_none_is_lost(rig, name):
    text = "a" * 100_000
    words = [token.text for token in rig.local.predict(name, text).tokens]
    assert ("".join(words), max(map(len, words)) <= segmenter.LONGEST_WORD) == (text, True)
