"""Every task's int8 gate, best epoch and early stopping know which way its metric improves."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fixtures.audio import write_tone_clips
from fixtures.environment import ROOT
from fixtures.images import write_encoder, write_pictures
from fixtures.series import measurements
from fixtures.structures import graph_lines, random_tree
from fixtures.text import column_text, entity_text, labelled_texts, pairs
from recurra import tasks
from recurra.api.jobs import Watcher
from recurra.catalog.local import Local
from recurra.store.manifest import Bundle, Manifest
from recurra.training import bundle as bundling
from recurra.training.group import Group
from recurra.training.loop import fit

TREES = "".join(random_tree(random.Random(n), 2) + "\n" for n in range(12))
UNLABELLED_ROOTS = "((- not) (+ good))\n((+ very) (- not))\n"
ROWS = "".join("{},{},{}\n".format(*row) for row in measurements(120))
SERIES = "".join(
    f"{n},{'xy'[n % 2]},{n % 2 + t / 9},{t},{-t}\n" for n in range(8) for t in range(3)
)
SUBWORDS = {"target_pieces": 330, "heads": 2, "max_sentence_pieces": 24}

# Each kind of model: its task, its file, its recipe, and the first score that `evaluate` gives.
CASES = {
    "tag": ("tag", column_text(8), {}, "accuracy"),
    "entities": ("tag", entity_text(8), {}, "f1"),
    "classify": (
        "classify",
        "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in labelled_texts(12)),
        {},
        "accuracy",
    ),
    "classify_series": ("classify_series", "series,label,a,b,u\n" + SERIES, {}, "accuracy"),
    "forecast": ("forecast", "a,b,u\n" + ROWS, {"horizon": 1, "input_columns": "u"}, "mse"),
    "generate": ("generate", "the dog ran\n" * 20, {"pieces": 300}, "cross_entropy"),
    "translate": (
        "translate",
        "".join(f"{source}\t{source}\n" for source, _ in pairs(1)) * 2,
        SUBWORDS | {"source_pieces": 330},
        "bleu",
    ),
    "transcribe": ("transcribe", partial(write_tone_clips, count=2), {"mels": 16}, "wer"),
    "caption": (
        "caption",
        partial(write_pictures, count=3),
        SUBWORDS | {"image_size": 32, "grid": 2},
        "bleu",
    ),
    "tree": ("tree", TREES, {}, "accuracy"),
    "tree nodes": ("tree", UNLABELLED_ROOTS, {}, "node_accuracy"),
    "graph class": ("graph", graph_lines(12), {}, "accuracy"),
    "graph nodes": ("graph", graph_lines(12), {"target": "hub"}, "accuracy"),
    "graph value": ("graph", graph_lines(12), {"target": "size"}, "mse"),
}
ERRORS = {"mse", "wer", "cross_entropy"}
STORED = {"tag": "tag-step", "classify": "classify-step", "transcribe": "transcribe-step"}


def prepared(case, folder, **values):
    """The case's recipe, examples and untrained network, whose dev set is its training set."""
    task, text, own, _ = CASES[case]
    data = tasks.get(task)
    if callable(text):
        path = text(folder)
    else:
        (path := folder / "train.txt").write_text(text)
    if task == "caption":
        own = own | {"encoder": str(write_encoder(folder / "tiny"))}
    small = {"hidden": 16, "embedding": 16, "layers": 1, "dropout": 0, "optimizer": "adamw"}
    small = {key: value for key, value in small.items() if key in data.recipe_class.model_fields}
    recipe = data.recipe_class(**small | own | values, mixed_precision=False)
    train = dev = data.read_examples(str(path), recipe, training=True)
    if task == "forecast":
        train, dev = data.hold_out(train, None, recipe)
    recipe, train, dev = data.fit_preprocessing(recipe, train, dev)
    torch.manual_seed(0)
    return recipe, dev, data.make_trainable(recipe, train, dev, None)


def test_every_task_that_trains_has_a_case():
    assert {task for task, *_ in CASES.values()} == set(tasks.names()) - {"imported"}


@pytest.mark.parametrize("case", CASES)
def test_learning_moves_the_dev_score_in_the_direction_that_the_loop_rewards(tmp_path, case):
    epochs = 25 if CASES[case][3] in ("bleu", "f1") else 8
    recipe, _, trainable = prepared(
        case, tmp_path, epochs=epochs, patience=epochs, learning_rate=0.03, keep_best=False
    )

    def dev_score():
        trainable.network.eval()
        with torch.no_grad():
            return trainable.dev_score(torch.device("cpu"))

    untrained = dev_score()
    fit(trainable, recipe, Group(torch.device("cpu")), None, Watcher())
    trained = dev_score()
    assert trained > untrained if trainable.dev_metric.higher_is_better else trained < untrained


@pytest.mark.parametrize("case", CASES)
def test_the_int8_gate_allows_a_better_score_and_refuses_a_worse_one(monkeypatch, case):
    task, *_, metric = CASES[case]
    data = tasks.get(task)
    recipe, bundle = (
        data.recipe_class(int8=True, int8_max_loss=1),
        Bundle(Manifest(task=task, recipe={}, files={}), {}),
    )
    int8_model = SimpleNamespace(info=SimpleNamespace(precision="int8"))
    monkeypatch.setattr(bundling, "load_model", lambda *_: int8_model)

    def allows(loss):
        scores = [50, 50 + loss if metric in ERRORS else 50 - loss]
        monkeypatch.setattr(data, "evaluate", lambda *_: {metric: scores.pop(0)})
        return bundling.score_bundle(bundle, recipe, [], Watcher()).manifest.int8

    assert list(map(allows, [-9, 0, 1, 1.5, float("nan")])) == [True, True, True, False, False]


@pytest.mark.parametrize(
    "case", [case for case in CASES if case not in ("graph nodes", "graph value")]
)
def test_the_gate_is_tested_on_the_score_that_a_real_model_gives_first(tmp_path, case):
    task, *_, metric = CASES[case]
    _, dev, _ = prepared(case, tmp_path)
    local = Local(ROOT / "tests/formats/1", int8=False)
    scores = tasks.get(task).evaluate(dev, partial(local.predict_many, STORED.get(task, task)))
    assert next(iter(scores)) == metric


@pytest.mark.parametrize("float_error, int8_error, served", [(0.1, 2, False), (2, 0.1, True)])
def test_graph_regression_is_served_in_int8_only_if_its_error_holds(
    tmp_path, monkeypatch, float_error, int8_error, served
):
    """The models are stand-ins, since no product of a graph network is quantised."""
    recipe, dev, _ = prepared("graph value", tmp_path, int8=True)

    def load(_name, _version, bundle, *_):
        error = int8_error if bundle.manifest.int8 else float_error
        return SimpleNamespace(info=SimpleNamespace(precision="int8"), error=error)

    def predict(_engine, model, _inputs):
        values = [{"value": [value + model.error for value in one.answers]} for one in dev]
        return [SimpleNamespace(tensors=[SimpleNamespace(lists=one.copy)]) for one in values]

    monkeypatch.setattr(bundling, "load_model", load)
    monkeypatch.setattr(bundling.local, "predict_all", predict)
    bundle = Bundle(Manifest(task="graph", recipe={}, files={}), {})
    manifest = bundling.score_bundle(bundle, recipe, dev, Watcher()).manifest
    assert (manifest.int8, manifest.scores["mse"]) == (served, pytest.approx(0.01))
