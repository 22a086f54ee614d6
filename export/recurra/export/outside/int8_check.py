"""Deciding on a real sample whether an outside model may be served in int8."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from recurra.export.compare import gap
from recurra.export.outside import running
from recurra.export.outside.roles import Roles
from recurra.runtime.device import Device
from recurra.runtime.loader import has_int8
from recurra.runtime.optimize.passes import apply, choose_passes
from recurra.runtime.session import Array, Graph

# A shorter sample is repeated, with the state kept, so that an error which builds up shows.
_FEWEST_CHUNKS = 1000
_MOST_REPEATED_VALUES = 2**22


def int8_passes(
    model: onnx.ModelProto,
    float_passes: list[str],
    roles: Roles,
    sample: Mapping[str, Array],
    max_error: float,
    report: Callable[[str], object],
) -> list[str] | None:
    """Return the wrapped model's passes with int8, or None unless that is within `max_error`."""
    chunks = running.sample_chunks(roles, sample)
    if roles.stateful:
        room = _MOST_REPEATED_VALUES // max(1, sum(one.size for one in chunks))
        repeats = max(1, min(-(-_FEWEST_CHUNKS // len(chunks[0])), room))
        chunks = [np.concatenate([one] * repeats) for one in chunks]
    wanted = running.run_wrapped(Graph(model, Device()), roles, chunks)
    errors = []

    def holds(candidate: onnx.ModelProto) -> bool:
        got = running.run_wrapped(Graph(candidate, Device()), roles, chunks)
        if not has_int8(candidate.graph):
            return bool(np.max(list(map(gap, got, wanted))) <= 1e-4)
        errors.append(float(np.max(list(map(_share_of_range, got, wanted)))))
        return errors[-1] <= max_error

    passes = choose_passes(model, holds, int8=True)
    if not errors:
        report("no part of the model can be int8; serving float")
        return None
    int8 = passes != float_passes and has_int8(apply(model, passes).graph)
    report(f"on the sample, int8 errs by {errors[-1]:.2g}; serving {'int8' if int8 else 'float'}")
    return passes if int8 else None


def _share_of_range(got: Array, wanted: Array) -> float:
    """Return the largest error over the output's range, however small that range is."""
    if wanted.dtype.kind != "f" or not wanted.size or got.shape != wanted.shape:
        return gap(got, wanted)
    low, high = min(0, float(wanted.min())), max(0, float(wanted.max()))
    return float(np.abs(got - wanted).max()) / (min(high - low, max(1, high, -low)) or 1)
