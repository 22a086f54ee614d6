"""What each input of an outside model is for, and where its batch axis may be."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, product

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

    @property
    def pairs(self) -> dict[str, str]:
        """For each state input, the output that is its next value."""
        return self.hints.state or {}

    @property
    def stateful(self) -> bool:
        """Whether a stream keeps anything between chunks."""
        return bool(self.state or self.controls or self.hints.context)


def candidate_roles(
    inputs: dict[str, Declared], outputs: dict[str, Declared], hints: Hints
) -> Iterator[Roles]:
    """Yield the possible choices of batch axes, the likeliest first."""
    pairs = hints.state or {}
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
        yield Roles(sent, state, controls, constants, shown, hints)


def check_hints(inputs: dict[str, Declared], outputs: dict[str, Declared], hints: Hints) -> None:
    """Refuse hints that name what the model does not have, or that conflict."""
    pairs = hints.state or {}
    roles = [*pairs, *hints.constants, *hints.context, *hints.controls]
    _check_known([*roles, *hints.shapes], inputs, "input")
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
    ports = []
    for axis in axes:
        if axis is not None and not 0 <= axis < len(full):
            raise BadInput(f"{one} has no axis {axis}")
        shape = [size for at, size in enumerate(full) if at != axis]
        if context and shape and shape[-1] != FREE:
            shape[-1] = max(0, shape[-1] - context)
        if given is not None:
            sizes = list(zip(shape, given, strict=False))
            if len(given) != len(shape) or any(a != b and FREE not in (a, b) for a, b in sizes):
                continue
            shape = list(map(max, sizes))
        fixed = shape if fixed_size else shape[:-1] if context else []
        if FREE not in fixed and 0 not in shape and (shape or not context):
            ports.append(Port(name=one.name, dtype=one.dtype, shape=tuple(shape), batch_axis=axis))
    if not ports:
        raise BadInput(
            f"no fixed shape fits {one}; give one stream's with --shape {one.name}=..., leaving "
            "out the batch axis and any context"
        )
    return ports
