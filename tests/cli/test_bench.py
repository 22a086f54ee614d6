"""`recurra bench` on inputs that are neither text nor audio."""

import json

import pytest

from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.processes import Server, recurra


@pytest.mark.parametrize("via", ["multiplex", "calls", "predict"])
def test_bench_takes_trees_images_and_rows(tmp_path, via):
    files = {
        "tree": b"(S a b)\n",
        "caption": image_bytes(picture("red")),
        "forecast": b"a,b,u\n1,2,3\n",
    }
    with Server(ROOT / "tests/formats/1") as server:
        for name, data in files.items():
            (tmp_path / name).write_bytes(data)
            options = (
                "--server",
                server.address,
                "--via",
                via,
                "--streams",
                2,
                "--seconds",
                0.1,
                "--json",
            )
            assert json.loads(recurra("bench", name, tmp_path / name, *options).stdout)["items"] > 0
