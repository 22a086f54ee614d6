"""Check an exported graph against PyTorch, at other shapes than it was traced at."""

import copy
from collections.abc import Sequence
from contextlib import suppress

import onnx
import torch

from recurra.core.errors import TrainingFailed
from recurra.export.compare import gap
from recurra.export.spec import GraphSpec
from recurra.runtime.device import Device
from recurra.runtime.session import Graph

SHAPES = [(time, batch) for time in (1, 3, 500) for batch in (1, 5)]
_TOLERANCE = 1e-5  # of the output's largest value, or of 1
_TIES = 0.002  # the fraction of integer outputs, such as an argmax, that may differ
# A recurrence can magnify rounding. PyTorch's own float32 against its float64 shows how much.
_NOISE_MULTIPLE = 20


def verify(
    spec: GraphSpec, model: onnx.ModelProto, shapes: Sequence[tuple[int, int]] = SHAPES
) -> None:
    """Raise `TrainingFailed` unless the graph agrees with its module at each (time, batch)."""
    graph = Graph(model, Device())
    precise = copy.deepcopy(spec.module).double()
    for time, batch in shapes:
        torch.manual_seed(time * batch)
        inputs = spec.sample(time, batch)
        with torch.no_grad():
            single = spec.module(*inputs)
            double = single
            with suppress(RuntimeError):  # a user's module may compute a part in float32 by name
                double = precise(*(x.double() if x.is_floating_point() else x for x in inputs))
        feed = {name: value.numpy() for name, value in zip(spec.inputs, inputs, strict=True)}
        exported = graph.run(spec.outputs, feed)
        for name, got, want, exact in zip(spec.outputs, exported, single, double, strict=True):
            floor = _TOLERANCE if want.is_floating_point() else _TIES
            allowed = floor + _NOISE_MULTIPLE * gap(want.numpy(), exact.numpy())
            apart = gap(got, want.numpy())
            if not apart <= allowed:
                raise TrainingFailed(
                    f"the exported graph's {name} differs from PyTorch's by {apart:.2g} at length "
                    f"{time}, batch {batch}, so it was not published"
                )
