"""Trees, graphs and captions: accuracy as served, and speed against PyTorch.

`--corpora` holds `sst`, `tu-mutag`, `tu-proteins`, and `ucm-captions` with `dataset.json.gz` and
`imgs.tar.gz`, whose N.jpg is the JSON's N.tif.
"""

import gzip
import json
import random
import statistics
import tarfile
import textwrap
from functools import partial

import numpy as np
import onnx
import orjson
import PIL.Image
from matplotlib.figure import Figure

from benchmarks.trained import scores, trained
from recurra import tasks
from recurra.catalog.local import Local
from recurra.kinds.image import Image
from recurra.metrics.bleu import caption_scores
from recurra.runtime.device import Device
from recurra.runtime.session import Graph
from recurra.tasks.caption.pixels import opened, pixels
from recurra.tasks.graph import tu

FOLDS = 10


def tree_model(options, cell="lstm"):
    """Train a tree model on SST if it is missing, and return its store."""
    files = (options.corpora / f"sst/{part}.txt.gz" for part in ("train", "dev"))
    return trained(options, "tree", f"sst-{cell}", [f"cell={cell}"], *files)


def trees(options):
    """Tabulate each tree cell's accuracy on SST's test set."""
    data, rows = tasks.get("tree"), {}
    for cell in ("lstm", "plain"):
        store, test = tree_model(options, cell), options.corpora / "sst/test.txt.gz"
        found = scores(store, f"sst-{cell}", test)
        polar = [
            e for e in data.read_examples(str(test), data.recipe_class()) if e.tree.labels[0] != "2"
        ]
        results = Local(store.root).predict_many(f"sst-{cell}", [one.text for one in polar])
        shares = [list(result.verdicts[0].probabilities.values()) for result in results]
        right = [
            (sum(p[3:]) > sum(p[:2])) == (one.tree.labels[0] > "2")
            for p, one in zip(shares, polar, strict=True)
        ]
        rows[cell] = {
            "five classes": found["accuracy"],
            "two": 100 * statistics.mean(right),
            "all nodes": found["node_accuracy"],
        }
    return {"SST test": rows}


def write_folds(options, name):
    """Write stratified folds of a graph set, and yield each fold's train, dev and test files."""
    graphs = list(tu.read(tu.files_of(str(options.corpora / f"tu-{name}")), "utf-8"))
    random.Random(0).shuffle(graphs)
    graphs.sort(key=lambda graph: graph["graph"]["label"])
    for fold in range(FOLDS):
        roles = {fold: "test", (fold + 1) % FOLDS: "dev"}
        files = [options.work / f"{name}-{fold}-{role}.jsonl" for role in ("train", "dev", "test")]
        for file, role in zip(files, (None, "dev", "test"), strict=True):
            own = [graph for n, graph in enumerate(graphs) if roles.get(n % FOLDS) == role]
            file.write_bytes(b"".join(orjson.dumps(graph) + b"\n" for graph in own))
        yield files


def graphs(options):
    """Tabulate the ten-fold accuracy on MUTAG and PROTEINS."""
    rows = {}
    for name in ("mutag", "proteins"):
        found = [
            scores(trained(options, "graph", f"{name}-{n}", [], train, dev), f"{name}-{n}", test)
            for n, (train, dev, test) in enumerate(write_folds(options, name))
        ]
        each = [one["accuracy"] for one in found]
        rows[name.upper()] = {"mean": statistics.mean(each), "deviation": statistics.stdev(each)}
    return {"Ten-fold accuracy": rows}


def caption_model(options):
    """Train the UCM captioner if it is missing, and return its store and the data's manifest."""
    source, folder = options.corpora / "ucm-captions", options.work / "ucm"
    if not (file := folder / "dataset.json").exists():
        with tarfile.open(source / "imgs.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        text = gzip.decompress((source / "dataset.json.gz").read_bytes()).decode()
        file.write_text(json.dumps(json.loads(text)).replace(".tif", ".jpg"))
    return trained(options, "caption", "ucm", ["image_size=126"], file), file


def captions(options):
    """Score the captioner beside a nearest-neighbour baseline, and draw sample captions."""
    (store, file), data = caption_model(options), tasks.get("caption")
    train = [
        e
        for e in data.read_examples(str(file), data.recipe_class(), training=True)
        if e.split == "train"
    ]
    test = data.read_examples(str(file), data.recipe_class())
    texts = [
        r.text for r in Local(store.root).predict_many("ucm", [Image.read(e.path) for e in test])
    ]

    vision = Graph(onnx.load_from_string(store.read("ucm", 1).files["vision.onnx"]), Device())

    def direction(example):
        square = pixels(opened(Image.read(example.path).data), 126).astype(np.float32)
        vector = vision.run(["y"], {"x": square})[0][0]  # the class token
        return vector / np.linalg.norm(vector)

    known = np.array(list(map(direction, train)))
    nearest = [train[(known @ direction(one)).argmax()].captions[0] for one in test]

    figure = Figure(figsize=(12, 11), dpi=80, layout="constrained")
    shown = random.Random(0).sample(range(len(test)), 16)
    for axes, row in zip(figure.subplots(4, 4).flat, shown, strict=True):
        axes.imshow(PIL.Image.open(test[row].path))
        axes.set_title(textwrap.fill(texts[row], 38), fontsize=9)
        axes.axis("off")
    figure.savefig(options.work / "captions.png")
    bleu = partial(caption_scores, captions=[one.captions for one in test])
    return {"UCM test": {"Recurra": bleu(texts), "Nearest training image": bleu(nearest)}}
