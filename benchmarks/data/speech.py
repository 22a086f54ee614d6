"""Unpacks AN4 and the Free Spoken Digit Dataset, and writes their manifests.

    python -m benchmarks.data.speech AN4_FOLDER FSDD_FOLDER FOLDER

Each folder holds gzipped tar files of FLAC clips, and AN4's holds its gzipped lists too.
"""

import csv
import sys
import tarfile
from pathlib import Path

from recurra.io.files import read_lines

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
FSDD_TEST, FSDD_DEV = range(5), range(5, 6)
LEFT_OUT = "theo"


def convert(an4, fsdd, folder):
    for archive in (*an4.glob("*.tar.gz"), *fsdd.glob("*.tar.gz")):
        with tarfile.open(archive) as file:
            file.extractall(folder, filter="data")

    def an4_rows(split):
        ids, texts = (
            [line for _, line in read_lines(str(an4 / f"an4_{split}.{kind}.gz"))]
            for kind in ("fileids", "transcription")
        )
        pairs = zip(ids, texts, strict=True)
        return [
            (f"wav/{i}.flac", text.partition("(")[0].strip(), i.split("/")[1]) for i, text in pairs
        ]

    parts = {name: [] for name in ("train", "dev", "fsdd-test", "left-out")}
    held = sorted({speaker for *_, speaker in an4_rows("train")})[10::21]
    for row in an4_rows("train"):
        parts["dev" if row[2] in held else "train"].append(row)
    for path in sorted(folder.glob("recordings/*.flac")):
        digit, speaker, index = path.stem.split("_")
        row = f"recordings/{path.name}", DIGITS[int(digit)], speaker
        part = (
            "fsdd-test" if int(index) in FSDD_TEST else "dev" if int(index) in FSDD_DEV else "train"
        )
        parts[part].append(row)
        if speaker == LEFT_OUT:
            parts["left-out"].append(row)
    parts["an4-test"] = an4_rows("test")
    for part in ("train", "dev"):
        parts[f"left-out-{part}"] = [row for row in parts[part] if row[2] != LEFT_OUT]
    for name, rows in parts.items():
        with (folder / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("path", "text", "speaker"), *rows])


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:]))
