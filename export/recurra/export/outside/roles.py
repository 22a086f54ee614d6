"""What each input of an outside model is for, and where its batch axis may be."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from recurra.core.errors import BadInput
from recurra.export.outside.reading import Declared, could_pair
from recurra.kinds.signature import FREE, Hints, Port
from recurra.runtime.session import Array

_MAX_CANDIDATES = 64


@dataclass(frozen=True)
class Roles:
    """A model's inputs sorted by role, with one candidate choice of their batch axes.

    Each port's shape is that of one stream's part.
    """

    sent: list[Port]  # the inputs that clients send
    state: list[Port]
    controls: list[Port]  # inputs with one value at a stream's first chunk, and another after it
    constants: dict[str, Array]
    outputs: list[Declared]  # those that clients get: not the state's, unless there are no others
    hints: Hints
    # One stream's, for the state that does not start from zeros.
    initial_state: dict[str, Array] = field(default_factory=dict)

    @property
    def pairs(self) -> dict[str, str]:
        """For each state input, the output that is its next value."""
        return self.hints.state or {}

    @property
    def stateful(self) -> bool:
        """Whether a stream keeps anything between chunks."""
        return bool(self.state or self.controls or self.hints.context)

    def context_of(self, port: Port) -> "Context | None":
        """Return the part of an input that repeats the stream's earlier values, if it has one."""
        if port.name not in self.hints.context:
            return None
        axis = _context_axis(port.name, self.hints, port.batch_axis, len(port.shape))
        length = self.hints.context[port.name]
        return Context(axis, length, (*port.shape[:axis], length, *port.shape[axis + 1 :]))


class Context(NamedTuple):
    """The overlap of an input's windows. The axis and shape are those of one stream's part."""

    axis: int
    length: int
    shape: tuple[int, ...]


def candidate_roles(
    inputs: dict[str, Declared], outputs: dict[str, Declared], hints: Hints
) -> Iterator[Roles]:
    """Yield the possible choices of batch axes, the likeliest first."""
    pairs = hints.state or {}
    if strays := hints.initial_state.keys() - pairs.keys():
        raise BadInput(f"{min(strays)} has an initial state, but is not a state input")
    constants = {name: _constant(inputs[name], value) for name, value in hints.constants.items()}
    names = [name for name in inputs if name not in constants]
    kept = {*pairs, *hints.controls}  # the inputs that the server supplies from a stream's state
    choices = [_ports(inputs[name], hints, name in kept) for name in names]
    shown = [one for one in outputs.values() if one.name not in pairs.values()]
    shown = shown or list(outputs.values())  # a bare cell's state is its answer
    for ports in islice(product(*choices), _MAX_CANDIDATES):
        sent = [port for port in ports if port.name not in kept]
        if not sent:
            raise BadInput("beside its state and constants, a model needs an input")
        state, controls = ([p for p in ports if p.name in kind] for kind in (pairs, hints.controls))
        initial = {
            port.name: _initial(inputs[port.name], port, hints.initial_state[port.name])
            for port in state
            if port.name in hints.initial_state
        }
        yield Roles(sent, state, controls, constants, shown, hints, initial)


def check_hints(inputs: dict[str, Declared], outputs: dict[str, Declared], hints: Hints) -> None:
    """Refuse hints that name what the model does not have, or that conflict."""
    pairs = hints.state or {}
    roles = [*pairs, *hints.constants, *hints.context, *hints.controls]
    _check_known([*roles, *hints.shapes, *hints.initial_state], inputs, "input")
    if strays := hints.context_axes.keys() - hints.context.keys():
        raise BadInput(f"{min(strays)} has a context axis and no context; add --context")
    _check_known(list(pairs.values()), outputs, "output")
    _check_known(list(hints.batch_axes), inputs | outputs, "input or output")
    if twice := [name for name in roles if roles.count(name) > 1]:
        raise BadInput(f"{twice[0]} can be only one of state, a constant, and one with context")
    for given, made in pairs.items():
        if not could_pair(inputs[given], outputs[made]):
            pair = f"{inputs[given]} and {outputs[made]}"
            raise BadInput(f"the state's {pair} differ in shape or type")


def _check_known(names: list[str], among: Mapping[str, Declared], kind: str) -> None:
    for name in names:
        if name not in among:
            listed = ", ".join(map(str, among.values()))
            raise BadInput(f"the model has no {kind} {name!r}; it has: {listed:.600}")


def _constant(one: Declared, value: object) -> Array:
    """Convert a user's constant to the input's type. A scalar fills the input's shape."""
    try:
        given = np.asarray(value)
        array = given.astype(one.dtype)
        if array.dtype.kind != "f" and (array != given).any():
            raise ValueError("it would be changed")
        shape = [1 if size == FREE else size for size in one.shape or ()]
        return array if array.ndim else np.full(shape, array)
    except (ValueError, TypeError, OverflowError) as error:
        raise BadInput(f"{value!r:.60} is no value for {one}: {error}") from None


def _initial(one: Declared, port: Port, value: object) -> Array:
    """Convert a user's initial state to one stream's part of the input. A scalar fills it."""
    if isinstance(value, bytes):  # Triton's data_file
        if len(value) != (size := math.prod(port.shape) * np.dtype(port.dtype).itemsize):
            raise BadInput(f"the initial state of {port} needs {size:,} bytes, not {len(value):,}")
        value = np.frombuffer(value, port.dtype).reshape(port.shape)
    array = _constant(one._replace(shape=port.shape), value)
    if np.isnan(array).any():
        raise BadInput(f"the initial state of {one.name} holds NaN")
    if array.squeeze().shape != tuple(size for size in port.shape if size != 1):
        raise BadInput(
            f"the initial state of {one.name} has the shape {list(array.shape)}, and one stream's "
            f"is {list(port.shape)}"
        )
    return array.reshape(port.shape)


def _context_axis(name: str, hints: Hints, batch_axis: int | None, rank: int) -> int:
    """Return the axis on which an input's windows overlap, among one stream's `rank` axes."""
    if (axis := hints.context_axes.get(name)) is None:
        return rank - 1
    return axis - (batch_axis is not None and batch_axis < axis)


def _ports(one: Declared, hints: Hints, fixed_size: bool) -> list[Port]:
    """Return the input once for each axis that could be its batch axis, the likeliest first."""
    given, context = hints.shapes.get(one.name), hints.context.get(one.name, 0)
    if one.shape is None and given is None:
        raise BadInput(f"the model does not declare the shape of {one.name}; give it with --shape")
    full = one.shape if one.shape is not None else (FREE,) * (len(given or ()) + 1)
    axes: list[int | None] = [axis for axis, size in enumerate(full) if size == FREE]
    axes += [axis for axis, size in enumerate(full) if size == 1]
    axes = [axis for axis, symbol in enumerate(one.symbols) if "batch" in symbol.lower()] or axes
    if fixed_size and len(full) == 3 and 1 in axes:  # PyTorch's [layers, batch, hidden]
        axes.insert(0, axes.pop(axes.index(1)))
    axes = [hints.batch_axes[one.name]] if one.name in hints.batch_axes else [*axes, None]
    if (overlapping := hints.context_axes.get(one.name)) is not None:
        if not 0 <= overlapping < len(full):
            raise BadInput(f"{one} has no axis {overlapping}")
        axes = [axis for axis in axes if axis != overlapping]
    ports = []
    for axis in axes:
        if axis is not None and not 0 <= axis < len(full):
            raise BadInput(f"{one} has no axis {axis}")
        shape = [size for at, size in enumerate(full) if at != axis]
        time = _context_axis(one.name, hints, axis, len(shape))
        if context and shape and shape[time] != FREE:
            shape[time] = max(0, shape[time] - context)
        if given is not None:
            sizes = list(zip(shape, given, strict=False))
            if len(given) != len(shape) or any(a != b and FREE not in (a, b) for a, b in sizes):
                continue
            shape = list(map(max, sizes))
        fixed = shape if fixed_size else shape[:time] + shape[time + 1 :] if context else []
        if FREE not in fixed and 0 not in shape and (shape or not context):
            ports.append(Port(name=one.name, dtype=one.dtype, shape=tuple(shape), batch_axis=axis))
    if not ports:
        raise BadInput(
            f"no fixed shape fits {one}; give one stream's with --shape {one.name}=..., leaving "
            "out the batch axis and any context"
        )
    return ports
