"""Reading, one epoch, and export, for every task's default recipe on a file and on ten times it."""

import gzip
import random
import time
from itertools import islice, pairwise

import torch

from benchmarks import cases, structures
from benchmarks.rounds import as_a_client
from recurra import tasks
from recurra.api.jobs import Watcher
from recurra.training.bundle import export_bundle
from recurra.training.group import Group
from recurra.training.loop import fit


def _sources(options):
    """Return each task's lines of data, header first, and how many go in the smaller file."""

    def lines(path):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
            return list(islice(file, 100_000))

    def shared(name):
        return lines(options.corpora / name)

    data = tasks.get("caption")
    photos = data.read_examples(
        str(structures.caption_model(options)[1]), data.recipe_class(), training=True
    )
    pairs = zip(*(shared(f"multi30k/train.{side}.gz") for side in ("en", "de")), strict=True)
    graphs = lines(next(structures.write_folds(options, "proteins"))[0])
    clips = lines(options.speech / "train.csv")
    return {
        "tag": (shared("ud-english-ewt/en_ewt-ud-train.conllu.gz"), 6000),
        "classify": (lines(options.work / "sst-train.jsonl"), 600),
        "generate": (shared("tinyshakespeare/input.txt.gz"), 1000),
        "translate": ([f"{a.strip()}\t{b}" for a, b in pairs], 300),
        "transcribe": (clips[:1] + [f"{options.speech}/{line}" for line in clips[1:]], 40),
        "forecast": (shared("etth1/ETTh1.csv.gz"), 1700),
        "classify_series": (lines(cases.write_walks(options.work / "more-walks.csv", 1000)), 5001),
        "tree": (shared("sst/train.txt.gz"), 500),
        "graph": (random.Random(0).sample(graphs, len(graphs)), 80),
        "caption": (
            ["image\tcaption\n", *(f"{e.path}\t{e.captions[0]}\n" for e in photos[::7])],
            20,
        ),
    }


def _times(task, file):
    """Return the seconds to read the file and to train one epoch, and what exporting needs."""
    data, marks = tasks.get(task), [time.perf_counter()]
    recipe = data.recipe_class(epochs=1)
    examples = data.read_examples(str(file), recipe, training=True)
    train, dev = (
        data.hold_out(examples, None, recipe) if task == "forecast" else (examples, examples[:8])
    )
    recipe, train, dev = data.fit_preprocessing(recipe, train, dev)
    trainable = data.make_trainable(recipe, train, dev, None)
    marks.append(time.perf_counter())
    fit(trainable, recipe, Group(torch.device("cpu")), None, Watcher())
    marks.append(time.perf_counter())
    return [b - a for a, b in pairwise(marks)], (task, trainable, recipe)


def run(options):
    """Tabulate each task's times to read, train and export."""
    torch.set_num_threads(1)
    as_a_client()
    rows, file = {}, options.work / "some-lines"
    for task, (lines, count) in _sources(options).items():
        times = []
        for part in (lines[:count], lines[: 10 * count]):
            file.write_text("".join(part))
            own, made = _times(task, file)
            times += own
        started = time.perf_counter()
        export_bundle(*made)
        names = "read", "epoch", "ten times: read", "its epoch", "export"
        rows[f"{task}, {count:,} lines"] = dict(
            zip(names, [*times, time.perf_counter() - started], strict=True)
        )
    return {"Training, seconds": rows}
