"""A model of every task, with inputs that nothing was tuned to.

Beside the sets that the other parts name, `--corpora` holds `tinyshakespeare/input.txt.gz`.
"""

import gzip
import io
import json
import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL.Image
import soundfile

from benchmarks import imported, series, structures, structures_speed, text
from benchmarks.peers import silero_wrapper
from benchmarks.trained import trained
from recurra.client import Audio, Decoding, Image, Tensors
from recurra.store.store import Store

STARTERS = Path(__file__).parents[1] / "models"


class Case(NamedTuple):
    """A model, and the inputs to time it on."""

    name: str
    what: str  # describes one input, for the table
    inputs: list
    grown: Callable  # given n, returns one input of n times a base size
    decoding: Decoding = Decoding()


def _speech(clips):
    soundfile.write(file := io.BytesIO(), np.concatenate(clips), 8000, format="WAV")
    return Audio(file.getvalue())


def _rows(count, seed=0):
    return Tensors.of({"values": np.random.default_rng(seed).normal(size=(count, 1))})


def _photo(image, times):
    side = int(1000 * times**0.5)
    PIL.Image.open(io.BytesIO(image.data)).resize((side, side)).save(file := io.BytesIO(), "JPEG")
    return Image(file.getvalue())


def write_walks(path, count):
    """Write labelled series of two classes, noise and its running sum, and return the path."""
    rng, rows = np.random.default_rng(0), ["series,label,x\n"]
    for number in range(count):
        values = rng.normal(size=50)
        rows += [
            f"{number},{number % 2},{x}\n" for x in (values.cumsum() if number % 2 else values)
        ]
    path.write_text("".join(rows))
    return path


def _store(options):
    """Return a store with every case's model, training or importing those that are missing."""
    store = Store(options.work / "every-model")
    for name in ("sst", "ptb"):
        text.trained(options, name)
    walks = write_walks(options.work / "walks.csv", 100)
    homes = {
        **dict.fromkeys(["en-pos", "en-pos-live", "en-zh", "en-speech"], Store(STARTERS)),
        **dict.fromkeys(["sst", "ptb"], Store(options.work / "text-models")),
        "sensor": series.sensor_model(options),
        "walks": trained(options, "classify_series", "walks", ["epochs=2"], walks),
        "sst-lstm": structures.tree_model(options),
        "proteins-0": structures_speed.graph_model(options, "proteins")[0],
        "ucm": structures.caption_model(options)[0],
    }
    for name, home in homes.items():
        if not store.versions(name):
            store.publish(name, home.read(*home.resolve(name)))
    if not store.versions("vad"):
        imported.import_file(silero_wrapper.MODEL, "vad", store.root, *silero_wrapper.FLAGS)
    return store


def every_case(options):
    """Return the store of models, and a `Case` for each of them."""
    store, rng = _store(options), random.Random(0)

    def lines(name):
        with gzip.open(options.corpora / name, "rt") as file:
            return list(filter(None, file.read().splitlines()))

    verse, trees = (
        [x for x in lines("tinyshakespeare/input.txt.gz") if x[-1] != ":"],
        lines("sst/test.txt.gz"),
    )
    speeches = [" ".join(verse[at : at + 3]) for at in range(0, len(verse), 3)]
    clips = [
        soundfile.read(f, dtype="int16")[0]
        for f in sorted((options.speech / "wav").rglob("*.flac"))[:400]
    ]
    graphs = structures_speed.graph_model(options, "proteins")[1].read_text().splitlines()
    photos = list(map(Image.read, rng.sample(sorted((options.work / "ucm/imgs").iterdir()), 100)))
    noise = np.random.default_rng(0).normal(0, 0.1, (2000, 512)).astype(np.float32)

    def prose(size):
        return lambda times: " ".join(verse[: size * times])

    scoring = Decoding(score_only=True)
    return store, [
        Case("en-pos", "three lines", speeches, prose(1000)),
        Case("en-pos-live", "three lines", speeches, prose(1000)),
        Case("en-zh", "a line", verse, prose(30)),
        Case(
            "en-speech", "a clip", [_speech([c]) for c in clips], lambda n: _speech(clips[: 10 * n])
        ),
        Case("sst", "three lines", speeches, prose(1000)),
        Case("ptb", "a line to score", verse, lambda n: "\n".join(verse[: 50 * n]), scoring),
        Case("sensor", "100 rows", [_rows(100, n) for n in range(500)], lambda n: _rows(1000 * n)),
        Case("walks", "100 rows", [_rows(100, n) for n in range(500)], lambda n: _rows(1000 * n)),
        Case("sst-lstm", "a tree", trees, lambda n: structures_speed.joined_trees(trees[: 80 * n])),
        Case(
            "proteins-0",
            "a graph",
            graphs,
            lambda n: structures_speed.joined_graphs(graphs[:20] * n),
        ),
        Case("ucm", "an image", photos, lambda n: _photo(photos[0], n)),
        Case("vad", "32 ms", [Tensors.of({"input": row}) for row in noise], None),
    ]


def as_files(name, inputs, folder):
    """Write the inputs as files for `recurra predict`, and return their paths."""
    folder, first = Path(tempfile.mkdtemp(dir=folder)), inputs[0]
    if isinstance(first, Audio | Image):
        files = [folder / str(number) for number in range(len(inputs))]
        for file, one in zip(files, inputs, strict=True):
            file.write_bytes(one.data)
        return files
    if isinstance(first, str):
        lines = inputs
    elif name == "vad":
        lines = [json.dumps(one.lists()) for one in inputs]
    else:
        lines = [f"series,{'y' if name == 'sensor' else 'x'}"]
        lines += [f"{n},{x}" for n, one in enumerate(inputs) for (x,) in one.lists()["values"]]
    (folder / "inputs").write_text("".join(line + "\n" for line in lines))
    return [folder / "inputs"]
