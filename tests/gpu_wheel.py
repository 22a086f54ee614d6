"""The real onnxruntime-gpu wheel, with no device. It is a large download, so this runs apart."""

import json
import subprocess
import sys

import pytest

from fixtures.environment import ROOT
from fixtures.processes import Server, recurra
from recurra.client import Client


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    install = ["install", "-q", "--no-deps", "-c", ROOT / "constraints.txt", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", *install, "onnxruntime-gpu"], check=True)
    return folder


@pytest.fixture
def in_use(wheel, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(wheel))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def test_cuda_fails_clearly_and_auto_serves_on_the_cpu(in_use):
    models = ["--models", ROOT / "models"]
    for command in (["serve", "--listen", "127.0.0.1:0"], ["predict", "en-pos"]):
        done = recurra(*command, *models, "--device", "cuda", check=False)
        assert (
            done.stderr
            == "error: CUDA was asked for, but CUDA finds no NVIDIA device on this machine\n"
        )
    done = recurra("predict", "en-pos", *models, stdin="Dogs")
    assert (done.stdout, done.stderr.startswith("running on cpu: CUDA finds no")) == (
        "Dogs/NOUN\n",
        True,
    )
    with Server(ROOT / "models") as server, Client(server.address) as client:
        assert (client.model("en-zh").device, client.predict("en-zh", "I like dogs.").text) == (
            "cpu",
            "我喜欢狗。",
        )
        assert "no NVIDIA device" in json.loads(server.log().splitlines()[0])["reason"]
