"""Files of word vectors, and the embeddings that start from them."""

import struct

import pytest
import torch

from fixtures.text import column_text, labelled_texts, pairs, sentences
from recurra import tasks
from recurra.api.jobs import Watcher
from recurra.catalog.local import Local
from recurra.core.errors import BadInput
from recurra.io.vectors import read_vectors
from recurra.recipes.base import check_recipe
from recurra.store.store import Store
from recurra.tasks.classify.data import Example
from recurra.tasks.tag.data import Sentence
from recurra.tasks.translate.data import Pair
from recurra.training import run
from recurra.training.group import Group
from recurra.training.loop import fit
from recurra.training.plan import choose_recipe, find_base

VECTORS = {"the": [1.0, -2.0, 0.5], "dog": [0.25, 1.0, 3.0], "café": [-1.0, 0.0, 2.0]}
GLOVE = "".join(f"{word} {' '.join(map(str, values))}\n" for word, values in VECTORS.items())
BINARY = b"3 3\n" + b"".join(
    f"{w} ".encode() + struct.pack("<3f", *v) + b"\n" for w, v in VECTORS.items()
)
EXAMPLES = {
    "tag": [Sentence(*pair) for pair in sentences(30)],
    "classify": [Example(*pair) for pair in labelled_texts(30)],
    "translate": [Pair(*pair) for pair in pairs(30)],
    "generate": [f"{text}\n" for text, _ in labelled_texts(30)],
}


@pytest.fixture
def write(tmp_path):
    def writer(content, name="vectors.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return str(tmp_path / name)

    return writer


def read(source):
    return {word: values() for word, values in read_vectors(source)}


@pytest.mark.parametrize(
    "text",
    [
        GLOVE,
        "3 3\n" + GLOVE.replace("\n", " \n"),
        "\ufeff\r\n" + GLOVE.replace("\n", "\r\n\r\n"),
        GLOVE.replace(" ", "\t"),
        GLOVE.replace(" ", "  "),
    ],
)
def test_text_files_as_tools_save_them(write, text):
    assert read(write(text)) == VECTORS


def test_word2vecs_binary_form_and_words_with_spaces(write):
    assert read(write(BINARY, "v.bin")) == VECTORS
    assert read(write(GLOVE + ". . . 1 2 3\n"))[". . ."] == [1, 2, 3]


@pytest.mark.parametrize(
    "content, name, message",
    [
        (GLOVE + "a 1 2\n", "v", "v:4: expected a word and 3 numbers, found 2"),
        (GLOVE + "a 1 2 3 4\n", "v", "v:4: expected a word and 3 numbers, found 4"),
        ("3 5\n" + GLOVE, "v", "v:2: expected a word and 5 numbers, found 3"),
        (GLOVE + "a 1 2,5 3\n", "v", "v:4: expected a word and its numbers"),
        (GLOVE + "a 1 nan 3\n", "v", "v:4: the vector is not finite"),
        ("just\nwords\n", "v", "v:1: expected a word and its numbers"),
        (BINARY[:-6], "v.bin", "vector 3 is cut short"),
        (struct.pack("<2i", 793712314, 12), "v.bin", "give its .vec file"),
    ],
)
def test_a_fault_is_named(write, content, name, message):
    with pytest.raises(BadInput, match=message):
        read(write(content, name))


@pytest.mark.parametrize(
    "overrides, message",
    [
        (["embedding=8"], "vectors 3 wide, and the embedding is 8 wide"),
        (["one_hot=true"], "not both"),
        (["vectors=", "freeze_vectors=true"], "needs vectors"),
    ],
)
def test_settings_that_do_not_fit_are_refused(write, overrides, message):
    with pytest.raises(BadInput, match=message):
        check_recipe(tasks.get("tag").recipe_class, {"vectors": write(GLOVE)}, overrides).resolved()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("task", EXAMPLES)
def test_every_text_task_starts_from_vectors_and_can_freeze_them(write, task, frozen):
    values = {"vectors": write(GLOVE), "freeze_vectors": frozen, "hidden": 8, "epochs": 1}
    recipe = check_recipe(tasks.get(task).recipe_class, values).resolved()
    trainable = tasks.get(task).make_trainable(recipe, EXAMPLES[task], EXAMPLES[task][:2], None)
    (table,) = {m for m in trainable.network.modules() if hasattr(m, "parametrizations")}
    before = table.weight.detach().clone()
    given = torch.tensor(list(VECTORS.values()))
    matches = torch.cosine_similarity(before[:, None], given, -1) > 1 - 1e-6
    # "café" is not in the training text. A vocabulary of features takes it in.
    assert matches.sum(0).tolist() == [1, 1, task in ("tag", "classify")]
    fit(trainable, recipe, Group(torch.device("cpu")), None, Watcher())
    kept, rows = (table.weight == before).all(1), matches[:, :2].any(1)
    assert kept[rows].tolist() == [frozen] * 2 and not kept[~rows].all()


def test_a_model_needs_its_vectors_file_no_more(write, tmp_path):
    store, source = Store(tmp_path / "models"), write(column_text(60), "train")
    overrides = [
        f"vectors={write(GLOVE)}",
        "freeze_vectors=true",
        "hidden=8",
        "layers=1",
        "epochs=1",
    ]
    recipe = choose_recipe("tag", None, overrides, None)
    run.train("tag", "m", recipe, source, None, store=store, watcher=Watcher())
    (tmp_path / "vectors.txt").unlink()
    base = find_base(store, "tag", "m")
    recipe = choose_recipe("tag", None, ["learning_rate=1e-9"], base)
    run.train("tag", "m", recipe, source, None, store=store, watcher=Watcher(), base=base)
    local = Local(store.root)
    assert [local.model("m").recipe[key] for key in ("vectors", "embedding")] == ["vectors.txt", 3]
    first, second = (local.predict(name, "the café").tokens[1].score for name in ("m@1", "m@2"))
    assert first == pytest.approx(second, abs=1e-5)
    with pytest.raises(BadInput, match="takes no vectors"):
        choose_recipe("tag", None, ["vectors=other.txt"], base)
