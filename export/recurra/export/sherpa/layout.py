"""Choosing, by their names, which files of a sherpa-onnx folder to import.

A folder may hold several *variants* of a model, such as epochs or chunk sizes, and each of a
variant's graphs in several precisions.
"""

import re
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import NamedTuple

from recurra.core.errors import BadInput

_ROLE = re.compile("encoder|decoder|joiner")
_PRECISION = re.compile(r"[._-](int8|fp16)\b")
_PRECISIONS = "", "int8", "fp16"  # in order of preference
_USUAL_CHUNK = 16
_AUDIO_SUFFIXES = ".wav", ".flac", ".ogg", ".mp3"
_NAMES_SHOWN = 12


class GraphFile(NamedTuple):
    """An ONNX file, with what its name says."""

    path: str
    role: str  # encoder, decoder, joiner, or "" for a whole model such as a CTC one
    variant: str  # the path, less the role and the precision
    precision: str

    @classmethod
    def named(cls, path: str) -> "GraphFile":
        folder, slash, name = path.removesuffix(".onnx").rpartition("/")
        role, precision = _ROLE.search(name), _PRECISION.search(name)
        variant = folder + slash + _PRECISION.sub("", _ROLE.sub("*", name, 1))
        return cls(path, role[0] if role else "", variant, precision[1] if precision else "")


def choose_encoder(
    paths: Collection[str], wanted: str, report: Callable[[str], object]
) -> GraphFile:
    """Choose the encoder, or the whole model, among those whose path contains `wanted`."""
    graphs = [one for one in _graphs(paths) if one.role in ("encoder", "")]
    if not graphs:
        raise BadInput(
            "found no encoder or CTC model in ONNX. A sherpa-onnx model is a folder with "
            f"encoder, decoder and joiner graphs, or one CTC graph; this has: {_shown(paths)}"
        )
    variants: dict[str, GraphFile] = {}
    for one in graphs:
        if wanted in one.path:
            variants.setdefault(one.variant, one)
    if not variants:
        raise BadInput(
            f"--variant {wanted!r:.60} is in none of: {_shown([one.path for one in graphs])}"
        )
    best, *others = sorted(variants.values(), key=_rank)
    if tied := [one.path for one in others if _rank(one) == _rank(best)]:
        raise BadInput(
            f"found several models: {_shown([best.path, *tied])}. Choose one with --variant and a "
            "part of its name"
        )
    if others:
        report(f"left out {_shown([one.path for one in others])}; --variant chooses another")
    return best


def companion(paths: Collection[str], encoder: GraphFile, role: str) -> GraphFile:
    """Find the encoder's decoder or joiner: the one named like it, or else the only one there."""
    graphs = [one for one in _graphs(paths) if one.role == role]
    beside = [one for one in graphs if _folder(one.path) == _folder(encoder.path)]
    found = [one for one in graphs if one.variant == encoder.variant] or beside
    if len({one.variant for one in found}) != 1:
        pattern = encoder.variant.replace("*", role)
        raise BadInput(f"{encoder.path} needs its {role}, and there is no {pattern}.onnx")
    return found[0]


def tokens_file(paths: Collection[str], encoder: GraphFile) -> str:
    """Find tokens.txt: beside the encoder or above it, or else the only one there is."""
    found = [path for path in paths if PurePosixPath(path).name == "tokens.txt"]
    for folder in PurePosixPath(encoder.path).parents:
        if (path := str(folder / "tokens.txt")) in found:
            return path
    if len(found) != 1:
        has = f"one of {_shown(found)}" if found else "the model's tokens.txt"
        raise BadInput(f"there is no tokens.txt beside {encoder.path}; put {has} there")
    return found[0]


def sample_recordings(paths: Collection[str]) -> list[str]:
    """List the recordings in test_wavs."""
    recordings = (path for path in paths if path.lower().endswith(_AUDIO_SUFFIXES))
    return [path for path in recordings if "test_wavs" in _folder(path).parts]


def _graphs(paths: Collection[str]) -> list[GraphFile]:
    """Describe the ONNX files, the preferred precision first."""
    graphs = [GraphFile.named(path) for path in paths if path.endswith(".onnx")]
    return sorted(graphs, key=lambda one: (_PRECISIONS.index(one.precision), one.path))


def _rank(one: GraphFile) -> tuple[int, ...]:
    """Prefer the top folder, a transducer, the last epoch, the usual chunk, the longest context."""

    def number(key: str, usual: int = 0) -> int:
        found = re.search(rf"{key}[-_](\d+)", one.variant)
        return int(found[1]) if found else usual

    chunk = abs(number("chunk", _USUAL_CHUNK) - _USUAL_CHUNK)
    epoch = -number("epoch"), -number("iter"), -number("avg")
    return one.path.count("/"), not one.role, *epoch, chunk, -number("left")


def _folder(path: str) -> PurePosixPath:
    return PurePosixPath(path).parent


def _shown(paths: Collection[str]) -> str:
    names = ", ".join(list(paths)[:_NAMES_SHOWN]) or "no files"
    return names + ", ..." * (len(paths) > _NAMES_SHOWN)
