"""Trees, graphs and images for the tests, and small untrained models of each."""

import io
import json
import random
import tempfile
from pathlib import Path

from support import untrained

TREES = {"tree-lstm": {}, "tree-plain": {"cell": "plain", "subwords": False}}
GRAPHS = {f"graph-{kind}": {"predicts": kind, "target": key} for kind, key in [("class", "y"), ("value", "size"), ("nodes", "hub")]}  # fmt: skip
COLOURS = {"red": (220, 30, 30), "green": (30, 200, 40), "blue": (30, 40, 220)}


def random_tree(rng, depth=4):
    """With its label, which is + unless an odd number of its words are "not"."""
    if not depth or rng.random() < 0.25:
        word = rng.choice(["not", "very", "good", "film"])
        return f"({'-' if word == 'not' else '+'} {word})"
    children = " ".join(random_tree(rng, depth - 1) for _ in range(rng.choice([1, 2, 2, 2, 3, 5])))
    return f"({'+-'[children.count('not') % 2]} {children})"


def random_graph(rng, most=12, directed=None):
    """Its class is whether it has a double bond, and a hub has three edges or more."""
    count = rng.randint(1, most)
    pairs = [(a, b) for a in range(count) for b in range(a + 1) if rng.random() < 2 / count]
    edges = [{"source": f"n{a}", "target": f"n{b}", "bond": rng.choices(["one", "two"], [9, 1])[0]} for a, b in pairs]  # fmt: skip
    nodes = [
        {"id": f"n{n}", "atom": rng.choice("CNO"), "place": [rng.random(), 50 * rng.random()], "hub": sum(pair.count(n) for pair in pairs) > 2}
        for n in range(count)
    ]  # fmt: skip
    answers = {"y": int(any(edge["bond"] == "two" for edge in edges)), "size": [100 + count, len(edges)]}  # fmt: skip
    directed = rng.random() < 0.5 if directed is None else directed
    return {"directed": directed, "graph": answers, "nodes": nodes, "edges": edges}


def graph_lines(count, seed=0, **options):
    rng = random.Random(seed)
    return "".join(json.dumps(random_graph(rng, **options)) + "\n" for _ in range(count))


def picture(colour, seed=0, size=(48, 40)):
    """Noise, whose left half has the colour."""
    import numpy as np
    from PIL import Image

    values = np.random.default_rng(seed).integers(100, 156, (*size[::-1], 3), np.uint8)
    values[:, : size[0] // 2] = COLOURS[colour]
    return Image.fromarray(values)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def write_pictures(folder, count):
    (folder / "images").mkdir(exist_ok=True)
    rows = ["image,caption\n"]
    for number in range(count):
        colour = list(COLOURS)[number % 3]
        picture(colour, number).save(folder / f"images/{number}.jpg")
        rows.append(f"{number}.jpg,A {colour} half is on the left.\n")
    (folder / "captions.csv").write_text("".join(rows))
    return folder / "captions.csv"


def write_encoder(folder, kind="vit"):
    """As the hub has one, with random weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    if kind == "vit":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 32, "patch_size": 8}
        config = transformers.ViTConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.logging.disable_progress_bar()
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    settings = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _from_text(task, text, **values):
    from recurra import tasks

    data = tasks.data_side(task)
    with tempfile.NamedTemporaryFile("w") as file:
        print(text, file=file, flush=True)
        return untrained(task, data.read_examples(file.name, data.RECIPE(**values)), 0.3, **values)


def make_tree(**values):
    return _from_text("tree", "\n".join(random_tree(random.Random(n)) for n in range(30)), **values)


def make_graph(**values):
    return _from_text("graph", graph_lines(30), **values)


def make_captioner():
    from recurra.tasks.caption import data

    with tempfile.TemporaryDirectory() as name:
        examples = data.read_examples(str(write_pictures(Path(name), 3)), data.RECIPE())
        sizes = {"image_size": 32, "grid": 2, "heads": 2, "target_pieces": 320, "max_sentence_pieces": 24}  # fmt: skip
        encoder = str(write_encoder(Path(name, "tiny")))
        return untrained("caption", examples, 0.5, encoder=encoder, **sizes)
