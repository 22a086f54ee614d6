"""The command line, run as a process: training, predicting, streaming and its errors."""

import json
import select
import signal
import subprocess
import sys

import pytest

from fixtures.processes import CLI, eventually, recurra
from fixtures.text import CONLLU, TEXT, column_text
from recurra.catalog.local import Local


@pytest.fixture(params=["store", "server"])
def where(request, store, server):
    return ["--models", store.root] if request.param == "store" else ["--server", server.address]


def objects(done):
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


def test_an_interrupted_run_resumes_then_scores_and_lists(tmp_path):
    (tmp_path / "train.txt").write_text(column_text(300))
    (tmp_path / "test.txt").write_text(column_text(50, seed=1))
    models = ["--models", tmp_path / "models"]
    train = ["train", "tag", "--train", tmp_path / "train.txt", "--name", "mine", *models]
    train += ["--set", "epochs=12", "--set", "hidden=32"]
    # A shell's background job ignores Ctrl-C, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen([*CLI, *train], stderr=subprocess.PIPE, text=True) as first:
        eventually(lambda: first.stderr.readline().startswith("epoch 1"), 120)
        first.send_signal(signal.SIGINT)
        assert "the same command resumes" in first.stderr.read()
    assert first.returncode != 0
    assert recurra("models", *models).stdout == ""
    done = recurra(*train)
    assert (done.stdout, "resuming after" in done.stderr) == ("mine@1\n", True)
    (report,) = objects(recurra("eval", "mine", tmp_path / "test.txt", "--json", *models))
    assert report["accuracy"] == 100
    assert recurra("models", *models).stdout.startswith("mine@1  tag  dev: accuracy 100")


def test_output_line_n_answers_input_line_n(where, store, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    lines = ["The old dog.", "", "   ", "Zoë\u2028said 好", "x" * 5000, "end"]
    text = "\ufeff" + "\r\n".join(lines)
    printed = objects(recurra("predict", "bilstm-tagger", "--json", *where, stdin=text))
    for got, result in zip(
        printed, Local(store.root).predict_many("bilstm-tagger", lines), strict=True
    ):
        assert [tuple(token.values())[:4] for token in got["tokens"]] == [
            t[:4] for t in result.tokens
        ]
    plain = recurra("predict", "bilstm-tagger", "-", *where, stdin=text).stdout.split("\n")
    assert [len(line.split()) for line in plain[:-1]] == [len(got["tokens"]) for got in printed]


def test_conllu_comes_back_with_only_its_labels_changed(where, store):
    results = Local(store.root).predict_many("bigru-tagger", [["I", "ca", "n't"], ["New York"]])
    labels = [token.label for result in results for token in result.tokens]
    template = CONLLU
    for gold in ("PRON", "AUX", "PART", "PROPN"):
        template = template.replace(gold, "{}")
    unlabelled = template.format(*"____")
    assert recurra("predict", "bigru-tagger", *where, stdin=unlabelled).stdout == template.format(
        *labels
    )


@pytest.mark.parametrize("command", ["stream", "predict"])
def test_results_come_before_the_input_ends(where, command):
    arguments = [*CLI, command, "bilstm-tagger", "--json", *where]
    with subprocess.Popen(
        arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:

        def ask(data):
            process.stdin.write(data)
            assert select.select([process.stdout], [], [], 30)[0]
            answer = json.loads(process.stdout.readline())
            return [token["text"] for token in answer["tokens"]], answer.get("final")

        if command == "stream":
            assert ask(b"The Zo\xc3") == (["The", "Zo"], False)
            assert ask(b"\xab\n") == (["The", "Zoë"], True)
        else:
            assert ask(b"A dog\n") == (["A", "dog"], None)
    assert process.returncode == 0


def test_stream_prints_a_sentence_a_line(where):
    printed = recurra("stream", "lstm-lookahead-tagger", *where, stdin=TEXT).stdout
    assert [len(line.split()) for line in printed.splitlines()] == [8, 9, 3]


@pytest.mark.parametrize("via", ["multiplex", "calls", "predict"])
def test_bench(where, via):
    options = ["--streams", 8, "--seconds", 0.3, "--chunk", "1-3", "--via", via, "--json"]
    (report,) = objects(recurra("bench", "bilstm-tagger", "-", *options, *where, stdin=TEXT))
    assert report["items_per_s"] == report["items"] / report["seconds"] > 0
    assert 0 < report["p50_ms"] <= report["p99_ms"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["predict", "nope"], "bigru-tagger, bigru_before-tagger"),
        (["predict", "bilstm-tagger", "missing.txt"], "cannot read missing.txt: no such file"),
        (["stream", "bilstm-tagger", "."], "cannot read ."),
        (["eval", "bilstm-tagger", "-"], "no labelled words"),
        (["bench", "bilstm-tagger", "-", "--chunk", "9-2"], "such as 1-15"),
        (["train", "dream", "--train", "a", "--name", "m"], "tag, transcribe"),
        (["train", "tag", "--train", "a", "--name", "m", "--set", "x=1"], "the keys are"),
        (["train", "tag", "--train", "a", "--name", "../m"], "not a model name"),
        (["serve", "--listen", "50051"], "HOST:PORT"),
    ],
)
def test_a_mistake_is_one_line(store, arguments, message):
    done = recurra(*arguments, "--models", store.root, check=False)
    (line,) = done.stderr.splitlines()
    assert (message in line, done.stdout) == (True, "")


def test_cuda_means_cuda_or_an_error(store, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for command in (["predict", "bilstm-tagger"], ["train", "tag", "--train", "a", "--name", "m"]):
        done = recurra(*command, "--models", store.root, "--device", "cuda", check=False)
        assert "CUDA" in done.stderr


def without(modules, *arguments):
    code = f"import sys; sys.modules.update(dict.fromkeys({modules})); import recurra.cli.main as m; m.main()"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, input="a\tDET", capture_output=True, text=True)


def test_the_base_install_is_a_whole_client_and_names_missing_extras(server, store):
    extras = ["torch", "onnxruntime", "onnx", "regex", "sentencepiece", "sacrebleu"]
    for command in ("predict", "stream", "eval"):
        assert (
            without(extras, command, "bilstm-tagger", "-", "--server", server.address).returncode
            == 0
        )
    assert "`cpu` or `gpu` extra" in without(extras, "serve", "--models", store.root).stderr
    assert (
        "`train` extra" in without(["torch"], "train", "tag", "--train", "a", "--name", "m").stderr
    )
