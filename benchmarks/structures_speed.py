"""Trees and graphs through gRPC on one core, against PyTorch on that core with the same weights.

PyTorch is given each input already parsed and encoded. Recurra is sent its text.
"""

import random
import time
from functools import partial
from itertools import cycle

import orjson
import safetensors.torch
import torch

from benchmarks import structures
from benchmarks.bulk import bulk_rate
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, pin, recurra_server
from benchmarks.rounds import medians
from benchmarks.trained import trained
from recurra import tasks
from recurra.tasks.graph.network import GraphNetwork
from recurra.tasks.graph.union import union_of
from recurra.training.plan import WEIGHTS_FILE

_CPU = torch.device("cpu")


def _rate(answer, inputs, seconds):
    """Return the inputs a second that `answer` handles on the server's core."""
    pin(SERVER_CORE)
    torch.set_num_threads(1)
    started, done = time.perf_counter(), 0
    with torch.inference_mode():
        for one in cycle(inputs):
            answer(one)
            done += 1
            if (elapsed := time.perf_counter() - started) > seconds:
                break
    pin(CLIENT_CORE)
    return done / elapsed


def _recursive(bundle, examples):
    """Return a plain PyTorch recursion that scores a tree's nodes, and the examples as its
    inputs."""
    recipe = tasks.get("tree").recipe_class(**bundle.manifest.recipe)
    trainable = tasks.get("tree").make_trainable(recipe, examples, examples, bundle.files)
    network = trainable.network.eval()
    network.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS_FILE]))

    def nested(tree):
        nodes = [torch.tensor(trainable.codec.encode([w]))[None] if w else [] for w in tree.words]
        for node, parent in zip(nodes[1:], tree.parents[1:], strict=True):
            nodes[parent].append(node)
        return nodes[0]

    def state(node, every):
        if isinstance(node, list):
            every += network.compose(*[state(child, every) for child in node])
        else:
            every += network.leaf(node)
        return every[-1]

    def answer(root):
        state(root, every := [])
        return network.head(torch.cat(every, 1))[0].softmax(2).tolist()

    return answer, [nested(one.tree) for one in examples]


def _one_at_a_time(bundle, examples):
    """Return a PyTorch function that classifies one graph, and the examples as its inputs."""
    recipe = tasks.get("graph").recipe_class(**bundle.manifest.recipe)
    network = GraphNetwork(recipe).eval()
    network.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS_FILE]))
    unions = [union_of([one.graph], recipe.fitted) for one in examples]
    return lambda union: network(union, _CPU).softmax(1).tolist(), unions


def joined_trees(texts):
    """Join bracketed trees into one right-branching tree."""
    return texts[0] if len(texts) == 1 else f"(2 {texts[0]} {joined_trees(texts[1:])})"


def joined_graphs(texts):
    """Join graphs in JSON into their disjoint union, renumbering the nodes."""
    whole = {"nodes": [], "edges": []}
    for graph in map(orjson.loads, texts):
        new = {node["id"]: n for n, node in enumerate(graph["nodes"], len(whole["nodes"]))}
        whole["nodes"] += [node | {"id": new[node["id"]]} for node in graph["nodes"]]
        for edge in graph["edges"]:
            whole["edges"].append(edge | {end: new[edge[end]] for end in ("source", "target")})
    return orjson.dumps(whole).decode()


def graph_model(options, name):
    """Train a graph model on the first fold if it is missing, and return its store and test
    file."""
    train, dev, test = next(structures.write_folds(options, name))
    return trained(options, "graph", f"{name}-0", [], train, dev), test


def run(options):
    """Tabulate trees and graphs answered a second, by Recurra and by PyTorch."""
    cases = [
        ("tree", "sst-lstm", structures.tree_model(options), options.corpora / "sst/test.txt.gz")
    ]
    cases += [("graph", f"{name}-0", *graph_model(options, name)) for name in ("mutag", "proteins")]
    rows = {}
    for task, name, store, file in cases:
        data, is_tree = tasks.get(task), task == "tree"
        examples = data.read_examples(str(file), data.recipe_class())
        texts = [one.text if is_tree else one.graph.text() for one in examples]
        texts = random.Random(0).sample(texts * 200, 2000)
        join = joined_trees if is_tree else joined_graphs
        large = [join(texts[at : at + 10]) for at in range(0, len(texts), 10)]
        peer = (_recursive if is_tree else _one_at_a_time)(store.read(name, 1), examples)
        with recurra_server(store.root) as (address, _):

            def side(peer, address, name, texts, large):
                rate = partial(bulk_rate, address, name, seconds=options.seconds)
                return {
                    "PyTorch": _rate(*peer, options.seconds),
                    "Recurra": rate(texts),
                    "Recurra, ten times the size": rate(large),
                }

            rows |= medians(
                options.rounds, {name: partial(side, peer, address, name, texts, large)}
            )
    return {"Inputs a second": rows}
