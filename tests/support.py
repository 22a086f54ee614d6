"""Data, models and servers that the tests share."""

import io
import math
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil

ON_CUDA = os.environ.get("TEST_DEVICE") == "cuda"  # `make test-gpu` sets it
ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-m", "recurra.cli"]
CELLS = ("lstm", "gru", "rnn")
MORE_CELLS = ("gru_before", "residual", "logistic", "relu", "delay")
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
RECOGNISERS = {
    "hear-lstm": {"cell": "lstm"},
    "hear-gru": {"cell": "gru", "sample_rate": 16_000, "lookahead": 0},
    "hear-both": {"bidirectional": True},
}
SPLITTERS = {  # they learn to split text, and find entities
    "raw-bi": {"gap": " ", "prefixes": "BIIB"},
    "raw-ahead": {"gap": "", "prefixes": "BILU", "bidirectional": False, "lookahead": 1, "one_hot": True},
}  # fmt: skip
CLASSIFIERS = {
    "class-max": {"pooling": "max"},
    "class-mean": {"pooling": "mean", "cell": "gru"},
    "class-last": {"pooling": "last", "layers": 2},
    "class-now-max": {"pooling": "max", "bidirectional": False},
    "class-now-mean": {"pooling": "mean", "bidirectional": False, "cell": "rnn"},
}
WRITERS = {
    "write-words": {"units": "words"},
    "write-pieces": {"units": "subwords", "cell": "gru", "layers": 1, "one_hot": True},
}
OTHER_TAGGERS = {
    **{f"{cell}-bi": {"cell": cell, "layers": 1} for cell in ("gru_before", "relu", "delay")},
    **{
        f"{cell}-now": {"cell": cell, "layers": 1, "bidirectional": False}
        for cell in ("residual", "logistic")
    },
}
FORECASTERS = {
    "cast-before": {"cell": "gru_before", "layers": 2, "horizon": 3, "feedback": True},
    "cast-delay": {"cell": "delay", "layers": 2, "simulate": True},
    "cast-narx": {"cell": "narx", "simulate": True, "taps": 3, "input_taps": 2},
    "cast-linear": {"cell": "linear", "gaps": "estimate"},
    "cast-window": {"lookback": 6, "segment": 2, "horizon": 2, "input_columns": ""},
    "cast-adapt": {"cell": "relu", "hidden": 5, "adapt": True},
}
SERIES_MODELS = FORECASTERS | {"sense": {}}
EVERY_MODEL = MODELS | TRANSLATORS | RECOGNISERS | SPLITTERS | CLASSIFIERS | WRITERS | OTHER_TAGGERS
# The running total of the last chunk's last value and this chunk's, looked up in a table. It keeps
# its state time-major, counts chunks past what float32 can, and branches on a constant.
TOTAL = """
<ir_version: 8, opset_import: ["": 16]>
total (float[?, ?] x, int64[?] row, float[1, ?, 1] state, int64[?] seen, int64 rate)
=> (float[?, 1] y, int64[?] count, float[1, ?, 1] stateN, int64[?] seen_out)
<float[3, 1] table = {0, 100, 200}, int64[1] last = {1}, int64 step = {16777217}, int64 two = {2}> {
    sum = ReduceSum(x, last)
    doubles = Equal(rate, two)
    added = If(doubles) <
        then_branch = yes () => (float[?, 1] a) { a = Add(sum, sum) },
        else_branch = no () => (float[?, 1] b) { b = Identity(sum) }
    >
    stateN = Add(state, added)
    offset = Gather(table, row)
    flat = Flatten<axis = 2>(stateN)
    y = Add(flat, offset)
    seen_out = Add(seen, step)
    count = Div(seen_out, step)
}
"""
NOTES = {"do": (400, 700), "re": (1000, 1000), "mi": (2400, 1500), "a": (3000, 3000)}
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


def entity_text(count, seed=0, gap=" ", prefixes="BIIB"):
    """A column file with raw sentences. An entity is a noun with its adjectives, of the kind WHO
    before the verb and WHAT after it."""
    lines = []
    for words, labels in sentences(count, seed):
        lines.append(f"# text = {gap.join(words[:-1])}.")
        for at, (word, label) in enumerate(zip(words, labels, strict=True)):
            first = labels[at - 1] == "DET"
            prefix = prefixes[(label == "NOUN") * 2 + (first == (label == "NOUN"))]
            kind = "WHAT" if "VERB" in labels[:at] else "WHO"
            lines.append(f"{word}\t{f'{prefix}-{kind}' if label in ('ADJ', 'NOUN') else 'O'}")
        lines.append("")
    return "\n".join(lines)


def labelled_texts(count, seed=0):
    """(text, class), where the class is the first word."""
    return [(" ".join(words), words[0]) for words, _ in sentences(count, seed)]


def untrained(task, data, spread, **values):
    import torch

    from recurra import tasks
    from recurra.training.bundle import export_bundle

    torch.manual_seed(0)
    kind = tasks.data_side(task).RECIPE
    recipe = kind(
        **{"hidden": 20} | ({"embedding": 16} if "embedding" in kind.model_fields else {}) | values
    )
    side = tasks.training_side(task)
    if hasattr(side, "fit_preprocessing"):
        recipe, data, _ = side.fit_preprocessing(recipe, data, data)
    trainable = side.prepare(recipe, data, data, None)
    for parameter in filter(lambda one: one.requires_grad, trainable.network.parameters()):
        torch.nn.init.normal_(parameter, std=spread)
    trainable.network.eval()
    return trainable, export_bundle(task, trainable, recipe).with_manifest(int8=True)


def make_splitter(gap, prefixes, **values):
    """It splits anywhere, and left to itself would give invalid sequences."""
    from recurra.tasks.tag import data

    with tempfile.NamedTemporaryFile("w") as file:
        print(entity_text(50, gap=gap, prefixes=prefixes), file=file, flush=True)
        examples = data.read_examples(file.name, data.RECIPE())
    sizes = {"segmenter_hidden": 20, "layers": 1, "max_sentence_tokens": MAX_SENTENCE}
    return untrained("tag", examples, 0.5, **sizes, **values)


def make_classifier(**values):
    from recurra.tasks.classify.data import Example

    data = [Example(*pair) for pair in labelled_texts(50)]
    return untrained("classify", data, 0.25, window_words=MAX_SENTENCE, **values)


def make_writer(**values):
    text = "".join(f"{text}\n" for text, _ in labelled_texts(50))
    return untrained("generate", [text], 0.4, pieces=330, max_tokens=9, **values)


def measurements(count, seed=0):
    """Rows of two targets, which follow the third column."""
    rng, a = random.Random(seed), 0
    for step in range(count):
        drive = math.sin(step / 3) + rng.gauss(0, 0.1)
        a = 0.7 * a + drive
        yield 100 + 10 * a, math.cos(step / 5), drive


def make_forecaster(input_columns="u", **values):
    from recurra.tasks.forecast.data import Series

    columns = (["a", "b"], ["u"]) if input_columns else (["a", "b", "u"], [])
    return untrained("forecast", [Series(None, *columns, list(measurements(90)))], 0.25, **values)


def make_series_classifier():
    from recurra.tasks.classify_series.data import Example

    data = [Example(["a", "b", "u"], list(measurements(9, n)), "xy"[n % 2]) for n in range(4)]
    return untrained("classify_series", data, 0.25)


def imported(text, **hints):
    import onnx.parser

    from recurra.export.outside.importing import import_model
    from recurra.kinds.signature import Hints

    return import_model(onnx.parser.parse_model(text), Hints(**hints), lambda _: None)


def make_total():
    state = {"state": "stateN", "seen": "seen_out"}
    return imported(TOTAL, state=state, constants={"rate": 1}, context={"x": 1})


def chunk(*values, row=0):
    """For that model."""
    import numpy as np

    return {"x": np.array(values, np.float32), "row": np.int64(row)}


def pairs(count, seed=0):
    """A language whose words are English ones spelled backwards, with the verb last."""
    for words, labels in sentences(count, seed):
        verb = labels.index("VERB")
        reordered = [*words[:verb], *words[verb + 1 : -1], words[verb]]
        yield " ".join(words[:-1]) + ".", " ".join(word[::-1] for word in reordered) + "。"


def make_translator(**values):
    """An untrained translator. It writes any bytes, and some of its outputs never end."""
    import torch

    from recurra.tasks.translate.data import Pair
    from recurra.tasks.translate.recipe import TranslateRecipe
    from recurra.tasks.translate.training import TranslateTraining
    from recurra.text.subwords import END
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


def sung(words, rate=8000, gap_s=0.12):
    """Audio in a language whose words are glides between two pitches, 0.24 s each."""
    import numpy as np

    count, gap = int(0.24 * rate), np.zeros(int(gap_s * rate))
    glides = [np.sin(2 * np.pi * np.linspace(*NOTES[w], count).cumsum() / rate) for w in words]
    return np.concatenate([gap, *(np.append(g * np.hanning(count) / 3, gap) for g in glides)])


def audio_file(wave, rate=8000, kind="WAV", subtype=None):
    import soundfile

    file = io.BytesIO()
    soundfile.write(file, wave, rate, subtype, format=kind)
    return file.getvalue()


def raw_audio(wave, form):
    """Encoded by libsndfile, with the wave in every channel."""
    subtype = {"pcm16": "PCM_16", "float32": "FLOAT", "mulaw": "ULAW", "alaw": "ALAW"}
    return audio_file(
        wave[:, None].repeat(form.channels, 1), form.rate, "RAW", subtype[form.encoding]
    )


def write_songs(folder, count, seed=0):
    """Clips of that language, and their manifest."""
    rng, rows = random.Random(seed), ["path,text\n"]
    for number in range(count):
        words = rng.choices(list(NOTES), k=rng.randint(1, 4))
        (folder / f"{seed}-{number}.wav").write_bytes(audio_file(sung(words)))
        rows.append(f"{seed}-{number}.wav,{' '.join(words)}\n")
    (folder / f"{seed}.csv").write_text("".join(rows))
    return folder / f"{seed}.csv"


def make_recogniser(**values):
    """An untrained recogniser, which hears words in anything."""
    import torch

    from recurra.tasks.transcribe.data import Clip
    from recurra.tasks.transcribe.recipe import TranscribeRecipe
    from recurra.tasks.transcribe.training import TranscribeTraining
    from recurra.training.bundle import export_bundle

    torch.manual_seed(0)
    recipe = TranscribeRecipe(**{"hidden": 20, "mels": 16, "pause_s": 0.2, **values})
    clips = [Clip("", "do re mi a dome mime remedied", 8000, 8000)]
    trainable = TranscribeTraining(recipe, clips, clips)
    for parameter in trainable.network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    trainable.network.eval()
    noise = torch.randn(1, 32_000) * torch.rand(32).pow(6).repeat_interleave(1000)
    head, logits = trainable.network.speech.head, trainable.logits(noise, torch.tensor([101]))[:, 0]
    scale = 4 / logits.std(0)  # so that every unit has its turn, and the blank most often
    head.weight.data *= scale[:, None]
    head.bias.data = ((head.bias - logits.mean(0)) * scale).detach()
    head.bias.data[0] += 5
    return trainable, export_bundle("transcribe", trainable, recipe).with_manifest(int8=True)


def bound_device(threads=1):
    """CUDA under `make test-gpu`. Otherwise the CPU, running what CUDA would."""
    from recurra.runtime.device import Device, choose_device

    return choose_device("cuda") if ON_CUDA else Device(threads=threads, io_binding=True)


class Near(list):
    """Equal to a list whose floats are within a thousandth of these, and whose other parts match."""

    def __eq__(self, other):
        def near(a, b):
            if isinstance(a, list | tuple):
                return isinstance(b, list | tuple) and len(a) == len(b) and all(map(near, a, b))
            return (
                math.isclose(a, b, rel_tol=1e-3, abs_tol=1e-3) if isinstance(a, float) else a == b
            )

        return near(self, other)

    def __ne__(self, other):
        return not self == other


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
    data = stdin.encode() if isinstance(stdin, str) else stdin
    done = subprocess.run([*CLI, *map(str, arguments)], input=data, capture_output=True)
    done.stdout, done.stderr = done.stdout.decode(), done.stderr.decode()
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


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def scrape(address):
    """Each Prometheus sample's value, by its name and labels as they are written."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as page:
        lines = [line.rpartition(" ") for line in page.read().decode().splitlines()]
    return {name: float(value) for name, _, value in lines if not name.startswith("#")}


class Server:
    """`recurra serve`, or `recurra trainer`, in a process of its own on a free loopback port."""

    def __init__(self, store, *options, listen="127.0.0.1:0", service="serve", **process):
        self._start([*CLI, service, "--models", store, "--listen", listen, *options], **process)

    def _start(self, command, **process):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = psutil.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=self._log, text=True, **process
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


class Console(Server):
    def __init__(self, *options):
        self._start([*CLI, "console", "--listen", "127.0.0.1:0", *options])
