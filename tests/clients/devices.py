"""The example that keeps devices' states in Valkey, against a real one and two replicas."""

import json
import runpy
import shutil
import subprocess
import sys

import numpy as np
import pytest
import valkey

from fixtures.environment import ROOT
from fixtures.processes import Server, eventually, free_address
from recurra.client import Client, StepInput
from recurra.store.store import Store

EXAMPLE, DEVICES = ROOT / "examples/devices.py", 10_000
reading = runpy.run_path(str(EXAMPLE))["reading"]


@pytest.fixture
def valkey_url(tmp_path):
    host, port = free_address().split(":")
    options = "--bind", host, "--port", port, "--dir", tmp_path, "--save", ""
    command = [ROOT / "build/valkey/bin/valkey-server", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("Ready to accept connections" in line for line in process.stdout)
            yield f"valkey://{host}:{port}"
        finally:
            process.terminate()


def test_states_in_valkey_outlive_the_worker_and_a_removed_version(tmp_path, valkey_url):
    folder = tmp_path / "models"
    shutil.copytree(ROOT / "tests/formats/1/forecast", folder / "forecast")

    def run(*arguments):
        command = [sys.executable, EXAMPLE, "forecast", "--valkey", valkey_url, *arguments]
        return subprocess.check_output(command, text=True)

    def rows(device, periods):
        return {"values": np.array([reading(device, period, 3) for period in periods])}

    with (
        Server(folder, "--poll-s", 0.1) as one,
        Server(folder) as two,
        Client(one.address) as client,
        valkey.from_url(valkey_url) as states,
    ):
        run("--server", one.address, two.address, "--periods", "0")
        printed = run("--server", two.address, one.address, "--periods", "1")
        assert "10,000 devices" in printed and " 0 failed" in printed
        assert states.dbsize() == DEVICES
        forecast = client.predict("forecast", rows(0, [0, 1])).arrays()["forecast"]
        assert json.loads(printed.rpartition(" is ")[2]) == forecast.tolist()

        # Each device's stored state goes on as if its readings had come together.
        kept = states.mget([f"recurra:forecast:{device}" for device in range(DEVICES)])
        steps = [StepInput(rows(device, [2]), kept[device]) for device in range(DEVICES)]
        wholes = client.predict_many("forecast", [rows(n, range(3)) for n in range(DEVICES)])
        assert [answer.final for answer in client.step_many("forecast", steps)] == [
            whole.items[2:] for whole in wholes
        ]

        store = Store(folder)
        store.publish("forecast", store.read("forecast", 1))
        store.remove("forecast", 1)
        eventually(lambda: client.step_many("forecast", steps[:1])[0].error)
        printed = run("--server", one.address, "--periods", "2", "--devices", "10")
        assert "10 devices begin again" in printed and " 0 failed" in printed
        assert client.step("forecast", None, states.get("recurra:forecast:0")).model == "forecast@2"
