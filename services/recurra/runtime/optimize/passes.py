"""The named passes that make an imported graph faster as it is loaded.

An importer stores a portable float graph in the standard form, and the names of the passes that
its check accepted:

    model = calibrate(model, feeds)  # optional: real inputs allow the fastest int8
    names = choose_passes(model, holds, int8=True)
    ...
    graph = loader.graph("encoder", one_step=False, ours=False, passes=names)

In the standard form, which `export/outside/wrapping.py` makes, the opset is 13 or later, and every
input has the batch first and free. Its other axes should be fixed, since most passes need shapes.
All state is one float32 `state` [batch, size], which comes out as `next_state`.
`engine/runners/window.py` moves a large state between such a graph and the arena.

For a file that comes quantised, first take `apply(model, ["dequantize"])` as the model.

A pass's name is a stored format. Unless a pass is int8, it changes results only by rounding.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import onnx
from onnx import helper

from recurra.core.errors import DamagedModel
from recurra.runtime.optimize import (
    affine,
    attention,
    caches,
    constants,
    convolutions,
    depthwise,
    dequantize,
    front_end,
    softplus,
    transposes,
    unroll,
)
from recurra.runtime.optimize import int8 as int8_products
from recurra.runtime.optimize.editable import EditableGraph
from recurra.runtime.session import Array

_OLDEST_OPSET = 13


class Pass(NamedTuple):
    """A rewrite of a whole graph."""

    run: Callable[[EditableGraph], bool]  # edits the graph, and returns whether it changed
    int8: bool = False  # whether it quantises, or pays only together with a pass that does
    cuda: bool = False  # whether it suits a GPU too


PASSES = {
    "dequantize": Pass(dequantize.run, cuda=True),
    "fold_constants": Pass(constants.run, cuda=True),
    "convolutions_as_products": Pass(convolutions.run),
    "unroll_recurrent": Pass(unroll.run, int8=True),
    "rolling_caches": Pass(caches.run),
    "strided_attention": Pass(attention.run),
    "coarse_softplus": Pass(partial(softplus.run, coarse=True), int8=True),
    "softplus": Pass(softplus.run),
    "fold_affine": Pass(affine.run),
    "depthwise_as_2d": Pass(depthwise.run),
    "int8_calibrated": Pass(int8_products.calibrated, int8=True),
    "int8_by_row": Pass(int8_products.by_row, int8=True),
    "unit_transposes": Pass(transposes.run),
    "front_end_by_stream": Pass(front_end.run),
}
"""Every pass by name, in the order in which they run."""

_QUANTIZING = {"int8_calibrated", "int8_by_row"}
# The int8 passes to go without at each try, from the fastest form to the most exact.
_INT8_TRIES = set[str](), {"coarse_softplus"}, {"coarse_softplus", "int8_calibrated"}


def apply(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """Return `model` after the named passes. It is itself left as it is."""
    return _apply(model, usable(names))[0]


def usable(names: Iterable[str], *, int8: bool = True, cuda: bool = False) -> list[str]:
    """Put names in order, less the int8 ones unless `int8`, and those that a GPU cannot use."""
    if unknown := (wanted := set(names)) - PASSES.keys():
        raise DamagedModel(
            f"the model needs the graph pass {min(unknown)!r}, which this release lacks; "
            "upgrade Recurra"
        )
    return [
        name
        for name, one in PASSES.items()
        if name in wanted and (int8 or not one.int8) and (one.cuda or not cuda)
    ]


def calibrate(model: onnx.ModelProto, feeds: Iterable[Mapping[str, Array]]) -> onnx.ModelProto:
    """Return `model` with the range of each product's input over `feeds` in its metadata.

    Each feed is one run's real inputs, `state` included.
    """
    if (graph := EditableGraph(model)).opset < _OLDEST_OPSET:
        return model
    for name in takewhile("int8_calibrated".__ne__, PASSES):
        PASSES[name].run(graph)
    ranges = int8_products.measure_ranges(graph, feeds)
    calibrated = onnx.ModelProto()
    calibrated.CopyFrom(model)
    metadata = {one.key: one.value for one in model.metadata_props}
    helper.set_model_props(calibrated, metadata | {int8_products.RANGES_KEY: json.dumps(ranges)})
    return calibrated


def choose_passes(
    model: onnx.ModelProto, holds: Callable[[onnx.ModelProto], bool], *, int8: bool
) -> list[str]:
    """Name the passes that change `model`, and whose result the check `holds` accepts.

    The float passes are checked first, by themselves. `loader.has_int8(candidate.graph)` tells the
    check when to allow for int8. A candidate on which the check raises is refused.
    """
    verdicts: dict[tuple[str, ...], bool] = {}

    def accepted(names: Iterable[str], one_of: Iterable[str] = PASSES) -> list[str]:
        """Return those of `names` that change the graph, if `one_of` does and the check agrees."""
        with suppress(Exception):
            candidate, changed = _apply(model, usable(names))
            if set(one_of).isdisjoint(changed):
                return []
            if (key := tuple(changed)) not in verdicts:
                verdicts[key] = holds(candidate)
            return changed if verdicts[key] else []
        return []

    floats = usable(PASSES, int8=False)
    if not (chosen := accepted(floats)):
        for name in floats:
            chosen = accepted([*chosen, name]) or chosen
    for without in _INT8_TRIES if int8 else ():
        if found := accepted({*chosen, *PASSES.keys() - floats} - without, _QUANTIZING):
            # A float pass may find nothing to do after an int8 one, yet is needed without it.
            return usable([*chosen, *found])
    return chosen


def _apply(model: onnx.ModelProto, names: Sequence[str]) -> tuple[onnx.ModelProto, list[str]]:
    """Run passes, and return the result with the names of those that changed anything."""
    if not names or (graph := EditableGraph(model)).opset < _OLDEST_OPSET:
        return model, []
    changed = [name for name in names if PASSES[name].run(graph)]
    return graph.to_model() if changed else model, changed
