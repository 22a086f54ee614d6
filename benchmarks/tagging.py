"""The starters on UD English EWT's test set: accuracy, and speed on raw text against spaCy."""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.processes import CLIENT_CORE, SERVER_CORE, on_core, pin, recurra_server
from benchmarks.rounds import medians
from recurra.catalog.local import Local
from recurra.client import Client
from recurra.io.files import read_lines
from recurra.tasks.tag import data
from recurra.tasks.tag.recipe import TagRecipe

STARTERS = Path(__file__).parents[1] / "models"


def accuracy(options):
    """Score the starter taggers, in int8 and in float32."""
    sentences, report = data.read_examples(options.ewt, TagRecipe()), {}
    for name in ("en-pos", "en-pos-live"):
        served, full = (
            partial(Local(STARTERS, int8=on).predict_many, name) for on in (True, False)
        )
        words = [sentence.words for sentence in sentences]
        changed = [
            a.label != b.label
            for one, other in zip(served(words), full(words), strict=True)
            for a, b in zip(one.tokens, other.tokens, strict=True)
        ]
        report[name] = data.evaluate(sentences, served) | {
            "accuracy in float": data.evaluate(sentences, full)["accuracy"],
            "changed by int8, %": 100 * statistics.mean(changed),
        }
    return report


def speed(options):
    """Measure the words tagged a second by spaCy and by Recurra, counting the treebank's words."""
    lines = [line[9:] for _, line in read_lines(options.ewt) if line.startswith("# text = ")]
    words = sum(len(sentence.words) for sentence in data.read_examples(options.ewt, TagRecipe()))
    text = options.work / "sentences.txt"
    text.write_text("\n".join(lines), "utf-8")

    def spacy():
        script = Path(__file__).parent / "peers/spacy_tagger.py"
        command = on_core(SERVER_CORE, options.peers / "spacy/bin/python", script, text)
        # Settings that hold OpenBLAS to an older CPU would slow it down.
        environment = {key: value for key, value in os.environ.items() if "OPENBLAS" not in key}
        return json.loads(subprocess.check_output(command, env=environment))

    def seconds(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def through(predictor, core):
        pin(core)
        predictor.predict_many("en-pos", lines)
        return {
            "bulk": seconds(lambda: predictor.predict_many("en-pos", lines)),
            "one at a time": seconds(lambda: [predictor.predict("en-pos", line) for line in lines]),
        }

    def command_line():
        predict = ["-m", "recurra.cli", "predict", "en-pos", "--models", STARTERS, *[text] * 10]
        command = on_core(SERVER_CORE, sys.executable, *predict)
        return {"bulk": seconds(lambda: subprocess.check_output(command)) / 10}

    with recurra_server(STARTERS) as (address, _), Client(address) as client:
        sides = {
            "spaCy": spacy,
            "Recurra, Predict": lambda: through(client, CLIENT_CORE),
            "Recurra, Predict, client on the server's core": lambda: through(client, SERVER_CORE),
            "Recurra, in-process": lambda: through(Local(STARTERS, device="cpu"), SERVER_CORE),
            "Recurra, CLI with its start": command_line,
        }
        times = medians(options.rounds, sides)
        pin(CLIENT_CORE)
    return {name: {way: words / time for way, time in ways.items()} for name, ways in times.items()}
