"""Trees and graphs: equal to PyTorch, whatever the batch, the chunks or the numbering."""

import gzip
import json
import random
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.models import GRAPHS, TREES, make_graph, make_tree
from fixtures.processes import Server, recurra
from fixtures.results import finals
from fixtures.structures import graph_lines, random_graph, random_tree
from recurra.catalog.local import Local
from recurra.client import FLUSH, Client, errors
from recurra.core import limits
from recurra.pipelines import documents
from recurra.store.store import Store
from recurra.tasks.graph import data as graph_data
from recurra.tasks.graph import features
from recurra.tasks.graph.node_link import graph_of
from recurra.tasks.graph.recipe import GraphRecipe
from recurra.tasks.graph.union import union_of
from recurra.tasks.tree import data as tree_data
from recurra.tasks.tree.brackets import parse
from recurra.tasks.tree.recipe import TreeRecipe

CPU, RANDOM = torch.device("cpu"), st.integers(0, 999).map(random.Random)
DEEP = "(+ (- not) " * 5000 + "(+ good)" + ")" * 5000
NODE = {"id": 1, "atom": "C", "place": [0, 0], "hub": False}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    store, networks = Store(tmp_path_factory.mktemp("structures")), {}
    for make, recipes in (make_tree, TREES), (make_graph, GRAPHS):
        for name, recipe in recipes.items():
            networks[name], bundle = make(**recipe)
            store.publish(name, bundle)
    return store, networks


@pytest.fixture(scope="module")
def local(made):
    return Local(made[0].root)


@pytest.fixture(scope="module")
def client(made):
    with Server(made[0].root) as server, Client(server.address) as client:
        yield client
        assert "traceback" not in server.log().lower()


def text_for(name, rng):
    return random_tree(rng) if name in TREES else json.dumps(random_graph(rng))


@pytest.mark.parametrize("name", TREES)
@given(rng=RANDOM)
def test_a_tree_equals_the_training_network_and_a_plain_recursion(made, local, name, rng):
    trainable, texts = made[1][name], [random_tree(rng) for _ in range(3)]
    network, tree = trainable.network, parse(texts[0])

    def state(node):
        if tree.words[node]:
            return network.leaf(torch.tensor(trainable.codec.encode([tree.words[node]]))[None])[0]
        children = torch.stack([state(n) for n, of in enumerate(tree.parents) if of == node])
        right = torch.linspace(0, 1, len(children)) if len(children) > 1 else torch.tensor([0.5])
        blends = (torch.tensordot(w / w.sum(), children, 1) for w in (1 - right, right))
        return network.compose(*blends)[0]

    verdicts = [result.verdicts[0] for result in local.predict_many(name, texts)]
    with torch.no_grad():
        shares = trainable.logits(list(map(parse, texts)), CPU)[0].softmax(1)
        root = network.head(state(0))[0].softmax(2).flatten()
    assert list(verdicts[0].probabilities.values()) == pytest.approx(root.tolist(), abs=1e-5)
    scores = [node.score for verdict in verdicts for node in verdict.nodes]
    assert scores == pytest.approx(shares.amax(1).tolist(), abs=1e-5)
    for node in verdicts[0].nodes:
        assert node.text in texts[0][node.start : node.end]
        assert re.fullmatch(r"\(.*\)", texts[0][node.start : node.end])


@pytest.mark.parametrize("name", GRAPHS)
@given(rng=RANDOM)
def test_a_graph_equals_the_training_network(made, local, name, rng):
    values, network = [random_graph(rng, 40) for _ in range(3)], made[1][name].network
    fitted = GraphRecipe(**local.model(name).recipe).fitted
    with torch.no_grad():
        y = network(union_of(list(map(graph_of, values)), fitted), CPU)
    items = [
        item for one in local.predict_many(name, map(json.dumps, values)) for item in one.items
    ]
    if fitted.value:
        got = [item.lists()["value"] for item in items]
        np.testing.assert_allclose(
            got, y.numpy() * fitted.value.scale + fitted.value.mean, 1e-4, 1e-3
        )
    else:
        assert [one.score for one in items] == pytest.approx(
            y.softmax(1).amax(1).tolist(), abs=1e-4
        )


@pytest.mark.parametrize("name", GRAPHS)
@given(rng=RANDOM)
def test_renumbering_the_nodes_changes_no_bit(local, name, rng):
    def answer(graph, names):
        result = local.predict(name, json.dumps(graph))
        by_node = {names[token.text]: token[3:5] for token in result.tokens}
        return by_node or result.tensors or result.verdicts[0].probabilities

    graph = random_graph(rng, 60)
    ids = [node["id"] for node in graph["nodes"]]
    new = dict(zip(ids, rng.sample(range(1000), len(ids)), strict=True))
    other = graph | {
        "nodes": [node | {"id": new[node["id"]]} for node in graph["nodes"]],
        "edges": [],
    }
    for edge in graph["edges"]:
        ends = [new[edge["source"]], new[edge["target"]]]
        source, target = ends if graph["directed"] else rng.sample(ends, 2)
        other["edges"].append(edge | {"source": source, "target": target})
    rng.shuffle(other["nodes"])
    rng.shuffle(other["edges"])
    assert answer(other, {str(b): a for a, b in new.items()}) == answer(graph, {a: a for a in ids})


@pytest.mark.parametrize("name", TREES | GRAPHS)
def test_batching_chunking_and_the_wire_change_nothing(local, client, name):
    rng = random.Random(0)
    texts = [text_for(name, rng) for _ in range(200)]
    alone = [local.predict(name, text) for text in texts]
    assert client.predict_many(name, texts) == alone
    for text, result in zip(texts[:10], alone, strict=False):
        size = rng.choice([1, 7, 300])
        pieces = [text[at : at + size] for at in range(0, len(text), size)]
        assert finals(client.stream(name, [*pieces, FLUSH, " \n", FLUSH])) == result.items
    streamed = finals(client.stream(name, [part for text in texts for part in (text, FLUSH)]))
    assert [one[:2] for one in streamed] == [one[:2] for result in alone for one in result.items]


def test_direction_and_repeated_edges_are_as_networkx_has_them(local):
    def value(*pairs, **kinds):
        edges = [{"source": a, "target": b, "bond": bond} for a, b, bond in pairs]
        graph = {"nodes": [NODE, NODE | {"id": [0, 1], "atom": "N"}], "links": edges, **kinds}
        return local.predict("graph-value", json.dumps(graph)).tensors

    there, back = (1, [0, 1], "one"), ([0, 1], 1, "one")
    assert value(there) == value(back) == value((1, [0, 1], "two"), back)
    assert value(there) != value(there, back, multigraph=True)
    assert value(there) != value(there, directed=True) != value(back, directed=True)


def test_the_smallest_and_deepest_inputs_work(made, client):
    for leaf in ("good", "(good)", "(X good)"):
        assert [node.text for node in client.predict("tree-lstm", leaf).verdicts[0].nodes] == [
            "good"
        ]
    assert len(client.predict("tree-lstm", DEEP).verdicts[0].nodes) == 10_001
    assert len(client.predict("tree-plain", f"(S {'a ' * 30_000})").verdicts[0].nodes) == 30_001
    loss = made[1]["tree-lstm"].loss([parse(DEEP)], CPU)
    assert (
        torch.autograd.grad(loss, made[1]["tree-lstm"].network.leaf.gates.bias)[0].isfinite().all()
    )
    loop = {"source": 1, "target": 1, "bond": "one"}
    for edges in ([], [loop]):
        graph = json.dumps({"nodes": [NODE, NODE | {"id": "alone"}], "edges": edges})
        assert [token.text for token in client.predict("graph-nodes", graph).tokens] == [
            "1",
            "alone",
        ]


def graph_with(nodes=(NODE,), edges=(), **more):
    return json.dumps({"nodes": nodes, "edges": edges, **more})


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("tree-lstm", "(+ (+ a) (+ (+ b)", "the ( at character 10 is never closed"),
        ("tree-lstm", "(+ a))", "the ) at character 6 closes no bracket"),
        ("tree-lstm", "(+ a) (+ b)", "ended before character 7"),
        ("tree-lstm", "(+ (+ a)\n ())", "its line 2, character 2 hold nothing"),
        ("tree-lstm", "(" * 10_001 + "(a)", "limit of 10,000 brackets deep"),
        ("tree-lstm", "(S " + "a " * 50_000, "limit of 50,000 nodes"),
        ("tree-lstm", "a" * 1025, "the limit is 1,024"),
        ("tree-lstm", " " * limits.MAX_TREE_CHARS + "a", "limit of 1,048,576 characters"),
        ("tree-lstm", ["(a)"], "as one text"),
        ("graph-class", "(a)", "not JSON"),
        ("graph-class", "[" * 5000, "not JSON"),
        ("graph-class", graph_with([]), "not empty"),
        ("graph-class", graph_with(edges=[{"source": 1, "target": "1"}]), "edge 1 has the target '1', which is no node"),
        ("graph-class", graph_with([NODE, NODE]), "two nodes have the id 1"),
        ("graph-class", graph_with([NODE, 3]), "node 2 is not an object"),
        ("graph-class", graph_with(directed="no"), "true or false"),
        ("graph-class", graph_with([{"id": 1}]), "needs each node's 'atom'"),
        ("graph-class", graph_with([NODE | {"place": [1]}]), "'place' is 2 numbers, not [1]"),
        ("graph-class", graph_with([{}] * 20_001), "the limits are 20,000 and 100,000"),
        ("graph-class", graph_with(edges=[0] * 100_001), "the limits are 20,000 and 100,000"),
        ("graph-class", " " * limits.MAX_GRAPH_CHARS + "{", "limit of 16,777,216 characters"),
    ],
    ids=lambda value: str(value)[:30],
)  # fmt: skip
def test_bad_input_gets_a_clear_error(client, name, text, message):
    with pytest.raises((errors.BadInput, errors.TooLarge), match=re.escape(message)):
        client.predict_many(name, [text_for(name, random.Random(0)), text])


def test_a_model_holds_only_so_much_unfinished_input(local, monkeypatch):
    monkeypatch.setattr(documents, "MAX_UNANSWERED_SIZE", 100)
    waiting = local.stream("tree-lstm", ["(S " + "a " * 40, ")", FLUSH])
    next(waiting)
    with pytest.raises(errors.ServerFull, match="unanswered input"):
        local.predict("tree-lstm", "(S " + "a " * 10 + ")")
    assert finals([next(waiting), next(waiting)])  # its tree is answered, and it stays open
    assert local.predict("tree-lstm", "(S " + "a " * 40 + ")").label


def test_a_stream_outlives_its_server_in_the_middle_of_a_large_tree(made, local):
    large = "(S " + "word    " * 40_000 + ")"  # more than twice a stream's credit
    parts = [DEEP, FLUSH, large[:-1], ")", FLUSH]
    with (
        Server(made[0].root) as first,
        Client(first.address) as client,
        client.open("tree-lstm") as stream,
    ):
        got = []
        for part in [
            DEEP,
            FLUSH,
            *(large[at : min(at + 9999, len(large) - 1)] for at in range(0, len(large), 9999)),
        ]:
            stream.send(part)
            while stream.pending:
                got += stream.receive().final
        first.process.kill()
        first.process.wait()
        with Server(made[0].root, listen=first.address):
            stream.send(")")
            stream.close()
            assert got + finals(stream) == finals(local.stream("tree-lstm", parts))


def test_tree_files_as_people_save_them(tmp_path):
    def read(text):
        (tmp_path / "t").write_bytes(text.encode())
        examples = tree_data.read_examples(str(tmp_path / "t"), TreeRecipe())
        return [one.tree[:4] for one in examples]

    clean = read("(S (A a) (B 8\xa01/2))\n(A c)\n")
    assert clean[0][0] == ["", "a", "8\xa01/2"]
    assert (
        read("\ufeffMy trees (v2)\r\n\r\n( (S\r\n  (A a)\r\n\t(B 8\xa01/2)) )\r\n\r\n (A c)")
        == clean
    )
    for text, message in [("(A a)\n(S (A a)\n(A b)", r"t:2: the \( at character 1"), ("((a) (b))", "no node has a label"), ("", "no trees")]:  # fmt: skip
        with pytest.raises(errors.BadInput, match=message):
            read(text)


def test_every_form_of_a_graph_file_reads_alike(tmp_path):
    def read(name, text=None):
        if text:
            (tmp_path / name).write_bytes(text.encode())
        return graph_data.read_examples(str(tmp_path / name), GraphRecipe())

    parts = {
        "A": "1, 2\n2, 1\n\n",
        "graph_indicator": "1\r\n1\r\n2",
        "graph_labels": "\ufeff1\n-1\n",
    }
    for part, text in (parts | {"node_attributes": "0.5,1\n2;3\n4\t5\n"}).items():
        (tmp_path / f"X_{part}.txt.gz").write_bytes(gzip.compress(text.encode()))
    nodes = [{"id": n + 1, "attributes": v} for n, v in enumerate([[0.5, 1], [2, 3], [4, 5]])]
    graphs = [
        {"graph": {"label": "1"}, "nodes": nodes[:2], "edges": [{"source": 1, "target": 2}]},
        {"graph": {"label": "-1"}, "nodes": nodes[2:], "links": []},
    ]
    clean = read("lines", "\n\n".join(map(json.dumps, graphs)))
    assert [one.answers for one in clean] == [["1"], ["-1"]]
    assert read("") == read("X_A.txt.gz") == read("list", json.dumps(graphs, indent=1)) == clean
    assert read("one", "\ufeff" + json.dumps(graphs[0], indent=1)) == clean[:1]
    for text, message in ("1, 2\n2, 4\n", "X_A.txt.gz:2: expected two nodes from 1 to 3"), ("1, 3", "different graphs"):  # fmt: skip
        (tmp_path / "X_A.txt.gz").write_bytes(gzip.compress(text.encode()))
        with pytest.raises(errors.BadInput, match=message):
            read("")


@pytest.mark.parametrize("values", [[1.5, 2, None], ["1.5", "2", "n/a"], [1.5, "2", "N/A"]])
def test_numbers_written_as_text_are_numbers(values):
    items = [{"x": value, "code": "7"} for value in values]
    fitted = features.fit(items, (), "node")
    assert features.encode(items, fitted, "node")[:, 1:].tolist() == [[1, -1], [1, 1], [1, 0]]
    with pytest.raises(errors.BadInput, match="is 1 numbers, not 'about 3'"):
        features.fit([{"x": 0.5}, {"x": "about 3"}], (), "node")


def trained_and_scored(folder, task, train, test, *settings):
    for name, text in ("train", train), ("test", test):
        (folder / name).write_text(text)
    models = "--models", folder / "models"
    sets = [part for one in settings for part in ("--set", one)]
    recurra("train", task, "--train", folder / "train", "--name", "m", *sets, *models)
    return json.loads(recurra("eval", "m", folder / "test", "--json", *models).stdout), models


def test_trees_are_learned_and_labelled_from_the_command_line(tmp_path):
    lines = [random_tree(random.Random(n), 1) + "\n" for n in range(500)]
    scores, models = trained_and_scored(
        tmp_path, "tree", "".join(lines[:400]), "".join(lines[400:]), "dropout=0"
    )
    assert scores["node_accuracy"] > 92
    text = "((not) (_ good))\n\nfilm\n"
    assert (
        recurra("predict", "m", *models, stdin=text).stdout == "(- (- not) (+ good))\n\n(+ film)\n"
    )
    first = json.loads(recurra("stream", "m", *models, stdin=text).stdout.splitlines()[0])
    assert (first["label"], [token["label"] for token in first["tokens"]]) == ("-", ["-", "-", "+"])


@pytest.mark.parametrize(
    "train, settings, good",
    [
        (graph_lines(300), [], lambda scores: scores["accuracy"] > 95),
        (graph_lines(300), ["target=size"], lambda scores: scores["rmse"] < 1.2),
        (graph_lines(3, most=400), ["target=hub"], lambda scores: scores["accuracy"] > 95),
    ],
    ids=["class", "value", "nodes of a few graphs"],
)
def test_graphs_are_learned_from_the_command_line(tmp_path, train, settings, good):
    scores, models = trained_and_scored(
        tmp_path, "graph", train, graph_lines(50, 1), "epochs=12", *settings
    )
    assert good(scores), scores
    assert len(recurra("predict", "m", tmp_path / "test", *models).stdout.splitlines()) == 50
