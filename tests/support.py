"""Data, models and servers that the tests share."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "recurra.cli"]
CELLS = ("lstm", "gru", "rnn")
MODELS = {
    **{f"{cell}-bi": {"cell": cell} for cell in CELLS},
    **{f"{cell}-ahead": {"cell": cell, "bidirectional": False, "lookahead": 2} for cell in CELLS},
    **{f"{cell}-now": {"cell": cell, "bidirectional": False, "subwords": False} for cell in CELLS},
}
TRANSLATORS = {
    "to-lstm": {"cell": "lstm"},
    "to-gru": {"cell": "gru", "embedding": 16, "tied_embeddings": False},
    "to-blind": {"attention": False},
}
MAX_SENTENCE = 12
TEXT = "The old dog barked at a cat. Dr. Zoë didn't see 3.5 of them!\nThey walked home"

_WORDS = {
    "DET": ["the", "a", "every"],
    "ADJ": ["old", "famous", "curious", "joyous"],
    "NOUN": ["dog", "cat", "station", "nation", "motion", "duck"],
    "VERB": ["barked", "walked", "jumped", "asked", "duck"],
}


def sentences(count, seed=0):
    """(words, labels) from a grammar in which only context tells what "duck" is."""
    rng = random.Random(seed)
    for _ in range(count):
        phrase = [["DET", *["ADJ"] * rng.randint(0, 2), "NOUN"] for _ in range(2)]
        labels = [*phrase[0], "VERB", *phrase[1]]
        yield [*(rng.choice(_WORDS[label]) for label in labels), "."], [*labels, "PUNCT"]


def column_text(count, seed=0):
    rows = ("".join(map("{}\t{}\n".format, *pair)) for pair in sentences(count, seed))
    return "\n".join(rows)


def make_model(**values):
    """An untrained tagger whose large weights make every label hang on its context."""
    import torch

    from recurra.tasks.tag.data import Sentence
    from recurra.tasks.tag.recipe import TagRecipe
    from recurra.tasks.tag.training import TagTraining
    from recurra.training.bundle import export_bundle

    torch.manual_seed(0)
    recipe = TagRecipe(
        **{"hidden": 20, "embedding": 12, **values}, max_sentence_tokens=MAX_SENTENCE
    )
    data = [Sentence(*pair) for pair in sentences(50)]
    trainable = TagTraining(recipe, data, data)
    for parameter in trainable.network.parameters():
        torch.nn.init.normal_(parameter, std=0.25)
    trainable.network.eval()
    return trainable, export_bundle("tag", trainable, recipe).with_manifest(int8=True)


def pairs(count, seed=0):
    """A language whose words are English ones spelled backwards, with the verb last."""
    for words, labels in sentences(count, seed):
        verb = labels.index("VERB")
        reordered = [*words[:verb], *words[verb + 1 : -1], words[verb]]
        yield " ".join(words[:-1]) + ".", " ".join(word[::-1] for word in reordered) + "。"


def make_translator(**values):
    """An untrained translator. It writes any bytes, and some of its outputs never end."""
    import torch

    from recurra.tasks.translate.codec import END
    from recurra.tasks.translate.data import Pair
    from recurra.tasks.translate.recipe import TranslateRecipe
    from recurra.tasks.translate.training import TranslateTraining
    from recurra.training.bundle import export_bundle

    torch.manual_seed(0)
    sizes = {"hidden": 24, "embedding": 24, "heads": 2, "source_pieces": 330, "target_pieces": 330}
    recipe = TranslateRecipe(**sizes | values, max_sentence_pieces=40)
    data = [Pair(*pair) for pair in pairs(50)]
    trainable = TranslateTraining(recipe, data, data)
    for parameter in trainable.network.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    trainable.network.decoder.head.bias.data[END] = 3
    trainable.network.eval()
    return trainable, export_bundle("translate", trainable, recipe).with_manifest(int8=True)


def whole(items):
    """Streamed items as Predict gives them: each sentence's passages joined into one."""
    joined = []
    for item in items:
        if joined and not getattr(joined[-1], "done", True):
            earlier = joined.pop()
            item = item._replace(text=earlier.text + item.text, boundary=earlier.boundary)
        joined.append(item)
    return joined


def recurra(*arguments, stdin="", check=True):
    done = subprocess.run(
        [*CLI, *map(str, arguments)], input=stdin, capture_output=True, encoding="utf-8"
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == check, done.stderr
    return done


def eventually(condition, timeout_s=20):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


def finals(updates):
    return [token for update in updates for token in update.final]


class Server:
    """`recurra serve` in a process of its own, on a free loopback port."""

    def __init__(self, store, *options, listen="127.0.0.1:0"):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [*CLI, "serve", "--models", store, "--listen", listen, *options]
        self.process = psutil.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        ready = self.process.stdout.readline()
        assert ready.startswith("listening on "), self.log()
        self.address = ready.split()[-1]

    def log(self):
        return Path(self._log.name).read_text()

    def megabytes(self):
        return self.process.memory_info().rss / 1e6

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
        self.process.communicate(timeout=20)
        self._log.close()
