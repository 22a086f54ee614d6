"""The training loop: resuming, early stopping, publishing, and the checks on recipes and data."""

import math
import shutil
from pathlib import Path

import pytest
import torch

from fixtures.text import column_text, sentences
from recurra.api.jobs import Watcher
from recurra.catalog.local import Local
from recurra.core.errors import BadInput, SetupError, TrainingFailed
from recurra.metrics.base import Metric
from recurra.recipes.base import check_recipe, read_values
from recurra.store.store import Store
from recurra.tasks.tag.data import Sentence
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.training import TagTraining
from recurra.training import loop, run
from recurra.training.group import Group

SMALL = {"hidden": 24, "embedding": 16, "epochs": 3}


def read_recipe(kind, task, name, overrides):
    return check_recipe(kind, read_values(task, name), overrides)


class Listener(Watcher):
    def __init__(self, stop_at=2.0):
        self.said, self._stop_at = [], stop_at

    def advanced(self, done, loss):
        if done >= self._stop_at:
            raise KeyboardInterrupt

    def say(self, message):
        self.said.append(message)


def fit(path, listener, **values):
    recipe = TagRecipe(**SMALL | values)
    torch.manual_seed(recipe.seed)
    data = [Sentence(*pair) for pair in sentences(60)]
    trainable = TagTraining(recipe, data[:50], data[50:])
    loop.fit(trainable, recipe, Group(torch.device("cpu")), path, listener)
    return torch.cat([parameter.flatten() for parameter in trainable.network.parameters()])


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_run_resumed_mid_epoch_ends_with_the_same_weights(tmp_path, monkeypatch, optimizer):
    undisturbed = fit(tmp_path / "a", Listener(), optimizer=optimizer)
    monkeypatch.setattr(loop, "_CHECKPOINT_EVERY_S", 0)
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "b", Listener(stop_at=0.5), optimizer=optimizer)
    listener = Listener()
    assert torch.equal(fit(tmp_path / "b", listener, optimizer=optimizer), undisturbed)
    assert listener.said[0].startswith("resuming after 1 epochs")
    assert not torch.equal(
        fit(tmp_path / "c", Listener(), optimizer=optimizer, seed=2), undisturbed
    )


def test_training_stops_when_dev_stops_gaining(tmp_path):
    listener = Listener()
    fit(tmp_path / "a", listener, epochs=50, patience=2, learning_rate=1e-12)
    assert len(listener.said) == 4
    assert listener.said[-1].startswith("stopping early")


def test_the_best_epoch_is_kept_unless_the_last_is_asked_for(tmp_path, monkeypatch):
    def weights(name, scores, **values):
        monkeypatch.setattr(TagTraining, "dev_score", lambda *_: scores.pop(0))
        return fit(tmp_path / name, Listener(), **values)

    last = weights("a", [1, 2, 3])
    assert torch.equal(weights("b", [3, 2, 1], keep_best=False), last)
    assert not torch.equal(weights("c", [3, 2, 1]), last)


@pytest.mark.parametrize("higher_is_better", [True, False])
def test_a_dev_score_that_is_not_finite_is_never_the_best(tmp_path, monkeypatch, higher_is_better):
    def weights(name, scores):
        monkeypatch.setattr(TagTraining, "dev_score", lambda *_: scores.pop(0))
        return fit(tmp_path / name, Listener(), optimizer="adamw")

    monkeypatch.setattr("recurra.tasks.tag.training.ACCURACY", Metric("score", higher_is_better))
    second = weights("a", [1, 2, 1] if higher_is_better else [2, 1, 2])
    assert torch.equal(weights("b", [math.nan, 5, math.inf]), second)
    assert torch.equal(weights("c", [math.nan] * 3), weights("d", [1, 1, 1]))


def train_small(store, watcher):
    recipe = TagRecipe(**SMALL, layers=1, optimizer="adamw")
    Path("train.txt").write_text(column_text(20))
    return run.train("tag", "m", recipe, "train.txt", None, store=Store(store), watcher=watcher)


class Saboteur(Listener):
    """Puts a file in the place of `path` once the model is trained and scored."""

    def __init__(self, path):
        super().__init__()
        self._path = Path(path)

    def say(self, message):
        if "; serving " in message:
            shutil.rmtree(self._path, ignore_errors=True)
            self._path.write_text("in the way")


def test_a_store_that_cannot_be_written_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models").mkdir()
    Path("models/m").write_text("in the way")
    with pytest.raises(SetupError, match="cannot write to the store models"):
        train_small("models", listener := Listener())
    assert listener.said == []


def test_a_finished_model_outlives_its_store_and_goes_to_another(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TrainingFailed, match=r"trained, but .* kept in \.recurra/runs/m-"):
        train_small("models", Saboteur("models"))
    assert train_small("other", listener := Listener()).reference == "m@1"
    assert not [message for message in listener.said if message.startswith(("epoch", "export"))]
    assert len(Local("other").predict("m", "The old duck.").tokens) == 4
    assert [*Path(".recurra/runs").iterdir(), *Path("other/.runs").iterdir()] == []


def test_a_model_that_can_be_kept_nowhere_is_published_from_its_checkpoint(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".recurra").write_text("in the way")
    with pytest.raises(TrainingFailed, match=r"trained, but .* checkpoint is in models/\.runs/m-"):
        train_small("models", Saboteur("models/m"))
    Path("models/m").unlink()
    assert train_small("models", listener := Listener()).name == "m"
    assert not [message for message in listener.said if message.startswith("epoch")]


def test_divergence_and_a_damaged_checkpoint_are_explained(tmp_path):
    with pytest.raises(TrainingFailed, match="lower learning_rate"):
        fit(tmp_path / "a", Listener(), learning_rate=1e30)
    (tmp_path / "b").write_bytes(b"rubbish")
    with pytest.raises(TrainingFailed, match="delete it"):
        fit(tmp_path / "b", Listener())


@pytest.mark.parametrize("recipe", ["default", "live"])
def test_a_small_file_is_enough_and_unseen_words_get_sensible_labels(tmp_path, recipe):
    (tmp_path / "train.txt").write_text(column_text(80))
    settings = read_recipe(TagRecipe, "tag", recipe, ["hidden=32"])
    store = Store(tmp_path / "models")
    info = run.train(
        "tag", "m", settings, str(tmp_path / "train.txt"), None, store=store, watcher=Listener()
    )
    assert info.scores["accuracy"] == 100
    result = Local(store.root).predict(
        "m", "The nervous duck painted a potion. The dog duck a duck."
    )
    assert " ".join(token.label for token in result.tokens) == (
        "DET ADJ NOUN VERB DET NOUN PUNCT DET NOUN VERB DET NOUN PUNCT"
    )
    assert not list((store.root / ".runs").iterdir())


def test_int8_is_allowed_only_if_the_score_holds(trainables, store, monkeypatch):
    from recurra.runtime import builder
    from recurra.training.bundle import score_bundle

    bundle, words = store.read("lstm-tagger", 1), [words for words, _ in sentences(40)]
    results = Local(store.root, int8=False).predict_many("lstm-tagger", words)
    dev = [Sentence(w, [t.label for t in r.tokens]) for w, r in zip(words, results, strict=True)]
    recipe = TagRecipe(int8_max_loss=3)
    assert score_bundle(bundle, recipe, dev, Listener()).manifest.int8
    monkeypatch.setattr(builder, "_WEIGHT_STEPS", 1)
    scored = score_bundle(bundle, recipe, dev, Listener()).manifest
    assert (scored.int8, scored.scores["accuracy"]) == (False, 100)


@pytest.mark.parametrize(
    "name, overrides, message",
    [
        ("default", ["hiden=3"], "unknown recipe key 'hiden'; the keys are: .*hidden"),
        ("default", ["cell=tcn"], "cell is 'tcn'.*'lstm', 'gru', .* or 'delay'"),
        ("default", ["epochs=0"], "epochs is '0'"),
        ("default", ["learning_rate=nan"], "learning_rate"),
        ("default", ["lookahead=1"], "add bidirectional=false"),
        ("default", ["epochs"], "KEY=VALUE"),
        ("best", [], "one of: .*default"),
    ],
)
def test_a_bad_recipe_says_what_is_valid(name, overrides, message):
    with pytest.raises(BadInput, match=message):
        read_recipe(TagRecipe, "tag", name, overrides)


def test_swapped_or_constant_columns_are_refused():
    data = list(sentences(20))
    with pytest.raises(BadInput, match="look swapped"):
        TagTraining(TagRecipe(), [Sentence(labels, words) for words, labels in data], [])
    with pytest.raises(BadInput, match="every training word has the label 'O'"):
        TagTraining(TagRecipe(), [Sentence(words, ["O"] * len(words)) for words, _ in data], [])


@pytest.mark.parametrize("bidirectional", [True, False])
def test_helper_and_neighbour_losses_reach_their_heads(bidirectional):
    data = [Sentence(w, labels, ([word[-1] for word in w],)) for w, labels in sentences(20)]
    recipe = TagRecipe(**SMALL, bidirectional=bidirectional, neighbour_loss=0.2)
    trainable = TagTraining(recipe, data, data)
    trainable.loss(range(20), torch.device("cpu")).backward()
    assert len(trainable.network) == 3 + bidirectional
    assert all(parameter.grad.any() for parameter in trainable.network.parameters())


def test_a_recipe_file(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_bytes(b"\xef\xbb\xbfcell: gru\r\nlearning_rate: 1e-3\r\nlabel_column: no\r\n")
    recipe = read_recipe(TagRecipe, "tag", str(path), ["epochs=2"])
    assert recipe == TagRecipe(cell="gru", learning_rate=0.001, label_column="no", epochs=2)
