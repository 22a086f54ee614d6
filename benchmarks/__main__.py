"""Runs the benchmarks, and prints each as a Markdown table."""

import argparse
import json
from pathlib import Path

from benchmarks import (
    adding,
    checkpoints,
    default_exports,
    footprint,
    http,
    imported,
    messages,
    paths,
    recognisers,
    report,
    series,
    speech,
    steps,
    streams,
    structures,
    structures_speed,
    tagging,
    text,
    training,
    translation,
)
from benchmarks.processes import CLIENT_CORE, pin

PARTS = {
    "streams": streams.run,
    "messages": messages.run,
    "checkpoints": checkpoints.run,
    "steps": steps.run,
    "accuracy": lambda options: {"EWT test, UPOS": tagging.accuracy(options)},
    "spacy": lambda options: {"Raw text, words a second": tagging.speed(options)},
    "http": http.run,
    "entities": text.entities,
    "text": text.accuracy,
    "pytorch": text.speed,
    "silero": imported.silero,
    "exports": default_exports.run,
    "sherpa": recognisers.run,
    "protocol": imported.protocol,
    "forecasts": series.accuracy,
    "adapting": series.adapting,
    "sensors": series.speed,
    "adding": adding.run,
    "trees": structures.trees,
    "graphs": structures.graphs,
    "structures": structures_speed.run,
    "captions": structures.captions,
    "joey": translation.run,
    "speech": speech.accuracy,
    "sphinx": speech.speed,
    "paths": paths.run,
    "growth": paths.growth,
    "training": training.run,
    "overload": speech.overload,
    "memory": lambda options: {"Memory": footprint.memory(options)},
    "start": lambda options: {"Start": footprint.start_up(options)},
}


def absolute(path):
    return Path(path).resolve()


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
parser.add_argument(
    "--peers", type=absolute, default="build/peers", help="made by peers/install_peers.sh"
)
parser.add_argument("--models", nargs="+", help="of `paths`, only these")
parser.add_argument("--ewt", help="UD English EWT's test file")
parser.add_argument(
    "--an4", type=absolute, help="the folder of AN4's dictionary and language model"
)
parser.add_argument(
    "--corpora", type=absolute, help="the folder of the sets that text.py and series.py name"
)
parser.add_argument(
    "--speech", type=absolute, default="build/speech", help="made by data/speech.py"
)
parser.add_argument(
    "--sherpa", type=absolute, default="build/sherpa", help="the folder that holds zipformer2-22m"
)
parser.add_argument(
    "--streams", type=int, nargs="+", default=[1, 32, 128], help="of `sherpa`, the counts to time"
)
parser.add_argument(
    "--live-seconds", type=float, default=10, help="of `sherpa`, each real-time trial; 0 for none"
)
parser.add_argument("--work", type=absolute, default="build/bench", help="for models and results")
parser.add_argument("--seconds", type=float, default=3, help="of each timing of streams")
parser.add_argument("--rounds", type=int, default=3, help="each figure is the median of these")
parser.add_argument("--plot", type=Path, help="draw throughput against latency into this file")
parser.add_argument(
    "--triton",
    metavar="HOST:PORT",
    help="use this running Triton; it must serve the repository that is written to WORK/triton",
)
parser.add_argument("--triton-pid", type=int, help="its process id, to report its CPU time")


def main():
    options = parser.parse_args()

    options.work.mkdir(parents=True, exist_ok=True)
    pin(CLIENT_CORE)
    results = {}
    for part in options.only:
        tables = PARTS[part](options)
        results |= tables
        curve = tables.pop("curve", None)
        if curve:
            report.plot(curve, options.plot)
        for title, rows in tables.items():
            print(report.table(title, rows), flush=True)
    (options.work / "results.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
