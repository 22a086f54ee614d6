"""The tutorial's commands and program run as written, in one shell."""

import os
import re
import subprocess
import sys
from pathlib import Path

from fixtures.environment import ROOT
from fixtures.processes import free_address


def test_the_tutorial_runs(tmp_path):
    blocks = re.findall(r"```(sh|py)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    steps = [code if kind == "sh" else f"python <<'END'\n{code}END\n" for kind, code in blocks]
    address = free_address()  # the default port may be taken
    script = "".join(steps).replace("recurra serve", "recurra serve --listen 127.0.0.1:50051")
    script = "set -e; trap 'kill $(jobs -p)' EXIT\n" + script.replace("127.0.0.1:50051", address)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "punctuate@1" in done.stdout
    predicted = re.search(r"^if/.*", done.stdout, re.MULTILINE)[0].split()
    streamed = [line.replace(" ", "/") for line in done.stdout.splitlines()[-10:]]
    assert streamed == predicted
