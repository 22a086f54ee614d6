"""What only a GPU can show. `make test-gpu` runs this with the engine's own tests.

Without TEST_DEVICE=cuda, the tests of whole processes can be rehearsed on the CPU.
"""

import json
import threading

import pytest

from fixtures.audio import write_tone_clips
from fixtures.cuda_graphs import every_graph, typed_nodes
from fixtures.environment import ON_CUDA
from fixtures.processes import Server, eventually, free_address, recurra, scrape
from fixtures.results import Near, finals
from fixtures.text import TEXT, column_text, pairs
from recurra.catalog.local import Local
from recurra.client import Client
from recurra.store.store import Store

DEVICE, NAME = ("cuda", "cuda:0") if ON_CUDA else ("cpu", "cpu")


def test_only_arithmetic_on_shapes_is_left_to_the_cpu(store):
    for model, graph in every_graph(store):
        computing = {
            node.name
            for node, types in typed_nodes(model)
            if ("T", "float") in types and node.op_type != "Shape"
        }
        # The encoder makes a mask from its lengths, which is one number a position.
        assert [
            one for one in graph.cpu_nodes() if one[1] in computing and one[0] != "Unsqueeze"
        ] == []


def test_versions_come_and_go_under_load(store, tmp_path):
    mine, metrics, names = (
        Store(tmp_path),
        free_address(),
        ["lstm-lookahead-tagger", "bigru-tagger", "translator-lstm", "gru-lookahead-tagger"],
    )
    expected = {
        f"m@{n}": Near(Local(store.root, device="cpu", int8=False).predict(name, TEXT).items)
        for n, name in enumerate(names, 1)
    }
    mine.publish("m", store.read(names[0], 1))
    options = [
        "--device",
        DEVICE,
        "--float",
        "--poll-s",
        0.05,
        "--unload-after-s",
        0.1,
        "--metrics",
        metrics,
    ]
    answers, done = [], threading.Event()

    def load():
        while not done.is_set():
            with client.open("m", finals_only=True) as stream:
                for at in range(0, len(TEXT), 9):
                    stream.send(TEXT[at : at + 9])
                stream.close()
                answers.append((stream.model, finals(stream)))

    with Server(tmp_path, *options) as server, Client(server.address) as client:
        threads = [threading.Thread(target=load) for _ in range(8)]
        for thread in threads:
            thread.start()
        try:
            for number, name in enumerate(names, 1):
                if number > 1:
                    mine.publish("m", store.read(name, 1))
                eventually(lambda: sum(model == f"m@{number}" for model, _ in answers) > 20, 60)  # noqa: B023
            assert all(thread.is_alive() for thread in threads)
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert (client.model("m").device, client.model("m").precision) == (NAME, "float32")
        assert any(f'device="{NAME}"' in name for name in scrape(metrics))
        assert "traceback" not in server.log()
    assert all(got == expected[model] for model, got in answers)


def test_a_stream_moves_from_a_cpu_server_to_the_device(store, tmp_path):
    Store(tmp_path).publish("m", store.read("lstm-lookahead-tagger", 1))
    address, text = free_address(), TEXT.replace("\n", " ") * 3
    with Client(address) as client:
        with Server(tmp_path, "--device", "cpu", "--float", listen=address):
            stream = client.open("m")
            stream.send(text[:100])
            early = stream.receive()
        with Server(tmp_path, "--device", DEVICE, "--float", listen=address):
            stream.send(text[100:])
            stream.close()
            assert finals([early, *stream]) == Near(client.predict("m", text).tokens)


@pytest.mark.parametrize("task", ["tag", "translate", "transcribe"])
def test_a_model_trained_on_the_device_serves_on_both(tmp_path, task):
    file = tmp_path / "train.tsv"
    if task == "transcribe":
        file = write_tone_clips(tmp_path, 150)
    else:
        file.write_text(
            column_text(200) if task == "tag" else "".join(f"{a}\t{b}\n" for a, b in pairs(800))
        )
    settings = ["hidden=64", "epochs=12", *["embedding=64", "dropout=0.05"] * (task == "translate")]
    where = ["--models", tmp_path / "models"]
    done = recurra(
        "train",
        task,
        "--train",
        file,
        "--name",
        "m",
        "--device",
        DEVICE,
        *where,
        *(f"--set={one}" for one in settings),
    )
    assert f"on {NAME}" in done.stderr
    for device in ("cpu", DEVICE):
        scores = json.loads(recurra("eval", "m", file, "--json", "--device", device, *where).stdout)
        assert scores.get("accuracy", scores.get("bleu")) > 80
