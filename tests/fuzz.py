"""Damaged copies of good inputs, through each of our parsers. Any error but a clear one is a find.

`make fuzz` runs it, under a cap on memory. FUZZ_SECONDS is the time for each parser.
"""

import json
import os
import random
import re
import resource
import shutil
import struct
import time
import traceback
import zlib
from functools import partial

import grpc
import numpy as np
import pytest
from google.protobuf.message import DecodeError

from fixtures.audio import audio_file, raw_audio, tone_audio
from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.onnx_models import total_chunk
from fixtures.processes import Server
from fixtures.structures import graph_lines, random_tree
from fixtures.text import TEXT, entity_text
from recurra import tasks
from recurra.api.config import StreamConfig
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, Local
from recurra.client import Audio, AudioFormat, Image, Tensors
from recurra.client.pending_requests import PendingRequests
from recurra.core.errors import InternalError, RecurraError
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.engine.streams import Failure
from recurra.io import vectors
from recurra.kinds.chunks import FLUSH, cost
from recurra.runtime.device import Device
from recurra.store.store import Store
from recurra.v1 import inference_pb2 as pb

SECONDS, SEED = float(os.environ.get("FUZZ_SECONDS", 20)), int(os.environ.get("FUZZ_SEED", 0))
MODELS, SLOWEST_S, MOST_BYTES = ROOT / "tests/formats/1", 5, 4 * 2**30
ODD = [b"", b"-1", b"0", b"1e999", b"1e30", b"NaN", b"9" * 20, b"9" * 5000, b"null", b"true", b"[]", b"{}", b'""', b"[[]]", b'"\\ud800"', b'"', b"\0", b"\n", b"\t", b",", b";", b"(", b")", b"\xff", "²".encode(), "\u2028".encode(), b"[" * 2000]  # fmt: skip
PART = re.compile(rb'"[^"]*"|[\w.-]+|\[[^][]*\]')
PHONE, ROWS = AudioFormat(8000), Tensors.of({"values": np.ones((3, 3))})
CHUNKS = {"tree": "(S (a b) c)", "graph": graph_lines(1), "caption": image_bytes(picture("red")), "imported": Tensors.of(total_chunk(1, 2))}  # fmt: skip
CHUNKS |= dict.fromkeys(["forecast", "forecast-adapt", "classify_series"], ROWS)
CHUNKS |= dict.fromkeys(
    ["transcribe-step", "transcribe-whole"], raw_audio(tone_audio(["do", "re"]), PHONE)[:9001]
)
CHUNKS |= {name: TEXT for name in Store(MODELS).names() if name not in CHUNKS}


@pytest.fixture(scope="module", autouse=True)
def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))


def damaged(data, rng):
    for _ in range(rng.choice([1, 1, 2, 4])):
        start = rng.randrange(len(data) + 1)
        end, parts = (
            start + rng.choice([0, 1, 1, 2, 8, 100, 10**6]),
            list(PART.finditer(data[:20_000])),
        )
        if parts and rng.random() < 0.6:
            start, end = rng.choice(parts).span()
        other = rng.choice(parts)[0] if parts else b""
        new = rng.choice(
            [
                rng.choice(ODD),
                rng.choice(ODD),
                other,
                rng.randbytes(min(end - start, 8)),
                data[start:end] * 2,
            ]
        )
        data = data[:start] + new + data[end:]
    return data


def fuzz(trials):
    """`trials` are pairs of a good input and what takes it."""
    rng, until, finds, runs = random.Random(SEED), time.monotonic() + SECONDS, {}, 0
    for good, take in trials:
        take(good)
    while (started := time.monotonic()) < until:
        good, take = rng.choice(trials)
        data, runs = damaged(good, rng), runs + 1
        try:
            take(data)
        except Exception as error:
            if type(error) is InternalError or not isinstance(error, RecurraError):
                place = traceback.extract_tb(error.__traceback__)
                where = next((f for f in place[::-1] if "recurra/" in f.filename), place[-1])
                at = next(
                    (n for n, (a, b) in enumerate(zip(good, data, strict=False)) if a != b), 0
                )
                finds[f"{where.filename}:{where.lineno} {type(error).__name__}"] = (
                    f"{error!s:.150}",
                    data[max(0, at - 40) : at + 60],
                )
        if time.monotonic() - started > SLOWEST_S:
            finds[f"slow: {take}"] = data[:200]
    print(f"{runs:,} runs")
    assert not finds, "\n".join(map(str, finds.items()))


def config_of(name):
    return StreamConfig(audio=PHONE if name.startswith("transcribe") else None, resumable=True)


def test_checkpoints():
    catalog = Catalog(Store(MODELS), Device(), LIMITS)

    def go_on(name, checkpoint, close=True):
        engine = Engine(LIMITS)
        call = engine.start_call()
        try:
            stream = engine.resume(
                call, 0, catalog.get(name), config_of(name), checkpoint, 10**6 * close
            )
            if close and name in ("tree", "graph", "caption"):  # the checkpoint holds a whole one
                engine.feed(stream, FLUSH)
            engine.feed(stream, CHUNKS[name])
            if close:
                engine.close(stream)
            while engine.has_work or call.outbox:
                if not call.outbox:
                    engine.step()
                elif isinstance(reply := engine.collect(call), Failure):
                    raise reply.error
            return close or checkpointing.save([stream])[0].data
        finally:
            engine.end_call(call)

    def take(name, head, tail):
        go_on(name, struct.pack("<I", zlib.crc32(head + tail)) + head + tail)

    trials = []
    for name in CHUNKS:
        body = go_on(name, b"", close=False)[4:]
        codec_at = 61 + 4 * catalog.get(name).arena.state_size
        trials += [(body[at:], partial(take, name, body[:at])) for at in (41, codec_at, codec_at)]
    fuzz(trials)


def test_multiplexed_messages():
    def message(name):
        requests = PendingRequests(tuple)
        for stream in (1, 2):
            requests.open(stream, name, config_of(name), None)
            for one in (CHUNKS[name], FLUSH):
                requests.put(stream, one, cost(one))
        return requests.take().SerializeToString()

    def take(data):
        """Most damage spoils the framing, so each column is also given odd values."""
        rng = random.Random(data)
        try:
            request = pb.MultiplexRequest.FromString(data)
        except DecodeError:
            request = pb.MultiplexRequest.FromString(rng.choice(good))
            tensors = request.tensors
            shapes = [spec.shape for layout in tensors.layouts for spec in layout.specs]
            column = rng.choice(
                [request.streams, request.kinds, request.lengths, tensors.layout, *shapes]
            )
            at = rng.randrange(len(column) + 1)
            column[at : at + rng.choice([0, 1, 1, 1])] = [
                rng.choice([0, 1, 2, 3, 4, 5, 6, 7, 99, 2**31 - 1])
            ]
        try:
            codes = [
                failure.code
                for response in call(iter([request.SerializeToString()]), timeout=20)
                for failure in response.failures
            ]
        except grpc.RpcError as error:
            codes = [error.code().value[0]]
        assert not {2, 4, 13, 14} & {*codes}, server.log()[
            -600:
        ]  # unknown, timed out, internal, gone

    good = list(map(message, CHUNKS))
    with Server(MODELS) as server, grpc.insecure_channel(server.address) as channel:
        call = channel.stream_stream(
            "/recurra.v1.Inference/Multiplex", None, pb.MultiplexResponse.FromString
        )
        fuzz([(one, take) for one in good])


def test_manifests(tmp_path):
    shutil.copytree(MODELS, tmp_path, dirs_exist_ok=True)

    def take(name, data):
        (tmp_path / name / "1/manifest.json").write_bytes(data)
        Catalog(Store(tmp_path), Device(), LIMITS, serving=True).get(name)

    fuzz(
        [((MODELS / name / "1/manifest.json").read_bytes(), partial(take, name)) for name in CHUNKS]
    )


def test_whole_inputs():
    local, wave = Local(MODELS), tone_audio(["do"])
    trials = [
        (CHUNKS[n].encode(), lambda data, n=n: local.predict(n, data.decode(errors="replace")))
        for n in ("tree", "graph")
    ]
    trials += [
        (image_bytes(picture("red"), kind), lambda data: local.predict("caption", Image(data)))
        for kind in ("PNG", "JPEG", "WEBP")
    ]
    trials += [
        (audio_file(wave, kind=kind), lambda data: local.predict("transcribe-step", Audio(data)))
        for kind in ("WAV", "FLAC", "OGG", "MP3")
    ]
    fuzz(trials)


def test_data_readers(tmp_path):
    (tmp_path / "a.wav").write_bytes(audio_file(tone_audio(["do"])))
    conllu = "# text = don't go\n1-2\tdon't\t_\t_\t_\t_\t_\t_\t_\t_\n" + "".join(
        f"{n}\t{w}\t_\tX\t_\t_\t0\troot\t_\t_\n" for n, w in enumerate(["do", "n't", "go"], 1)
    )
    coco = {"images": [{"id": 1, "file_name": "a.png", "split": "val", "sentences": [{"raw": "Hi"}]}], "annotations": [{"image_id": 1, "caption": "A cat"}]}  # fmt: skip
    files = [
        ("tag", conllu), ("tag", entity_text(2)), ("generate", TEXT), ("translate", "source\ttarget\na b\tc d\ne\tf\n"),
        ("classify", 'text,label\n"a, b",x\nc,y\n'), ("classify", '{"text": "a", "label": 1}\n{"text": "b", "label": [2]}\n'), ("classify", "__label__x a b\n__label__y c\n"),
        ("transcribe", "path,text,offset,duration\na.wav,do,0.1,0.2\n"), ("caption", json.dumps(coco)), ("caption", '{"image": "a.png", "captions": ["A", "B"]}'),
        ("forecast", "date,a,b\n2020-01-01 10:00,1.5,2\n2020-01-01 11:00,,3\n2020-01-01 13:00,2,4\n"), ("forecast", "day;a\n13.01.2020;1,5\n14.01.2020;2,5\n"),
        ("classify_series", "series,time,label,a\n1,0,x,1\n1,1,x,2\n2,0,y,3\n"), ("tree", random_tree(random.Random(1))), ("graph", graph_lines(2, most=3).replace('"y": 0', '"y": 1', 1)),
    ]  # fmt: skip
    path = tmp_path / "file"

    def take(task, data):
        path.write_bytes(data)
        side = tasks.get(task)
        examples = side.read_examples(str(path), side.recipe_class(), training=True)
        if task in ("tag", "tree", "graph"):
            list(side.read_inputs(str(path), side.recipe_class()))
        if task in ("graph", "forecast", "classify_series"):
            tasks.get(task).fit_preprocessing(side.recipe_class(), examples, examples)

    def take_vectors(data):
        path.write_bytes(data)
        list(vectors.read_vectors(str(path)))

    fuzz(
        [
            (b"2 2\na 0.5 1\nb 1 2\n", take_vectors),
            *((text.encode(), partial(take, task)) for task, text in files),
        ]
    )
