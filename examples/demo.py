"""`make demo`: train a small model, serve it beside the starters, and stream through each."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import prose

from recurra.client import FLUSH, Audio, Client
from recurra.core.recording import Recording

RECURRA = [sys.executable, "-m", "recurra.cli"]
UNPUNCTUATED = (
    "when a name is not found at all an exception is raised if the object is a class its "
    "attributes are searched first otherwise python looks in the module for example a function "
    "can be called with no arguments"
)
SENTENCE = "They can fish, but we can't refuse the refuse. Zorblaxians flimbered quietly."
ENGLISH = "Where is the station? If it rains tomorrow, I will stay at home and read."


def main(folder):
    store, data = folder / "models", folder / "prose.tsv"
    for starter in ("en-pos", "en-pos-live", "en-zh", "en-speech"):
        shutil.copytree(Path(__file__).parents[1] / "models" / starter, store / starter)

    print("1. Training a one-way LSTM to restore capitals and punctuation", flush=True)
    prose.write_columns(data)
    train = ["train", "tag", "--train", data, "--name", "punctuate", "--recipe", "live"]
    train += ["--set", "lookahead=2", "--set", "hidden=128", "--set", "epochs=12"]
    subprocess.run([*RECURRA, *train, "--models", store], check=True)

    print("\n2. Serving it beside the starters", flush=True)
    serve = [*RECURRA, "serve", "--models", store, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            with Client(server.stdout.readline().split()[-1]) as client:
                show(client)
        finally:
            server.terminate()


def show(client):
    print(f"\n3. punctuate, fed a character at a time\n   in:  {UNPUNCTUATED}\n   out:", end="")
    for update in client.stream("punctuate", UNPUNCTUATED):
        print("".join(f" {prose.restore(token)}" for token in update.final), end="", flush=True)

    for step, model, note in [
        (4, "en-pos-live", "each label is final one word later"),
        (5, "en-pos", "[provisional labels] are revised until the sentence ends"),
    ]:
        print(f"\n\n{step}. {model}: {note}", end="")
        with client.open(model) as stream:
            for start in range(0, len(SENTENCE), 12):
                stream.send(piece := SENTENCE[start : start + 12])
                print(f"\n   {piece!r:16} {describe(stream.receive())}", end="")
            stream.close()
            print(f"\n   {'(close)':16} {describe(stream.receive())}", end="")

    print(f"\n\n6. en-zh: text comes as soon as every hypothesis agrees on it\n   in:  {ENGLISH}")
    stretches = (update.text for update in client.stream("en-zh", ENGLISH))
    print("   out:", " | ".join(filter(None, stretches)))

    print("\n7. en-speech, on a synthetic voice: [interim text], then a final at each pause")
    recording, shown = Recording(Audio.read(Path(__file__).with_name("spoken.flac"))), None
    with client.open("en-speech", audio=recording.format) as stream:
        for block in [*recording.blocks(), FLUSH]:
            stream.send(block)
            final, guess = stream.receive()
            for one in final:
                print(
                    f"   {one.start_s:.1f} to {one.end_s:.1f} s: {one.text} ({one.confidence:.0%})"
                )
            if guess and guess != shown:
                print(f"     [{guess[0].text}]")
            shown = guess


def describe(update):
    final, guess = (" ".join(f"{t.text}/{t.label}" for t in tokens) for tokens in update)
    return f"{final} [{guess}]".strip() if guess else final


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
