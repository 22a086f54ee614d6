"""The built wheel, as a stranger installs it. Slow, so `make test-wheel` runs it apart."""

import subprocess
import sys

from fixtures.environment import ROOT
from fixtures.text import column_text


def test_the_wheel_trains_and_serves_from_outside_the_checkout(tmp_path):
    def run(*command, check=True, stdin=""):
        done = subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, text=True)
        assert (done.returncode == 0) == check, done.stderr
        return done.stdout if check else done.stderr

    def install(extras):
        constraints = ROOT / "constraints.txt"
        run("venv/bin/pip", "install", "-q", "-c", constraints, f"{wheel}{extras}")

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    recurra = tmp_path / "venv/bin/recurra"
    (tmp_path / "train.txt").write_text(column_text(100))
    train = [recurra, "train", "tag", "--train", "train.txt", "--name", "m", "--set", "epochs=5"]

    install("")
    assert "en-pos-live@" in run(recurra, "models", "--models", ROOT / "models")
    assert "`cpu` or `gpu` extra" in run(recurra, "serve", check=False)

    install("[cpu]")
    assert "`train` extra" in run(*train, check=False)
    tagged = run(
        recurra, "predict", "en-pos", "--models", ROOT / "models", stdin="The dog is barking."
    )
    assert tagged == "The/DET dog/NOUN is/AUX barking/VERB ./PUNCT\n"

    install("[cpu,train]")
    assert run(*train) == "m@1\n"
    serve = [recurra, "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(serve, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().split()[-1]
            streamed = run(recurra, "stream", "m", "--server", address, stdin="the dog barked")
        finally:
            server.terminate()
    assert streamed == "the/DET dog/NOUN barked/VERB\n"
