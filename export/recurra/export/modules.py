"""Publishing a user's own PyTorch module as a model that takes and returns tensors."""

import copy
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import (
    TreeSpec,
    keystr,
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_unflatten,
)

from recurra.core.errors import BadInput, RecurraError, TrainingFailed
from recurra.export.example import Axes, TimeLoop, as_time_loop, find_axes, loops_over_time, resized
from recurra.export.from_torch import export_graph
from recurra.export.outside.batching import FrozenBatch, free_batch
from recurra.export.outside.importing import INT8_MAX_ERROR, import_model
from recurra.export.outside.reading import relaxed
from recurra.export.outside.running import STREAMS
from recurra.export.spec import GraphSpec
from recurra.export.time_loop import scanned
from recurra.export.verify import verify
from recurra.kinds.signature import Hints
from recurra.nn.stack import recurrent_node
from recurra.runtime.session import Array
from recurra.store.store import Store, check_name

_LOOP_SHAPES = (1, 5), (3, 1), (40, 5)  # (time, batch); a loop in Python is slow on long inputs


def publish(
    module: nn.Module,
    example: Tensor | Sequence[Any],
    name: str,
    *,
    models: str | Path = "models",
    outputs: Sequence[str] = (),
    initial_state: Any = None,
    context: Mapping[str, int] | None = None,
    sample: Mapping[str, Array] | None = None,
    int8_max_error: float = INT8_MAX_ERROR,
    promote: bool = True,
) -> str:
    """Export `module`, verify it against PyTorch, publish it, and return NAME@VERSION.

    `example` is what `forward` takes, with a batch above 1. If the last thing that `forward`
    returns is shaped like its last argument, that is the state. It starts from zeros, or from
    `initial_state`, which is nested like it. `context` gives the time steps by which an input's
    windows overlap. `sample` and `int8_max_error` are as in `recurra import`.
    """
    check_name(name)
    module = copy.deepcopy(module).cpu().eval()
    given = [example] if isinstance(example, Tensor) else list(example)
    leaves, structure = tree_flatten(given)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise BadInput(
            "the example holds only tensors, in any tuples, lists and dicts; give the state too"
        )
    leaves = [leaf.detach().cpu() for leaf in leaves]
    copies = tree_unflatten([leaf.clone() for leaf in leaves], structure)
    result, layer_sizes = _run_example(module, copies)
    state_count = len(tree_leaves(given[-1])) if _returns_state(given, result) else 0
    _check_no_state_is_lost(module, len(given), state_count, bool(layer_sizes))

    arguments = list(inspect.signature(module.forward).parameters)
    arguments += [f"input{number}" for number in range(len(arguments), len(given))]
    names = [
        argument if isinstance(value, Tensor) else f"{argument}{number}"
        for argument, value in zip(arguments, given, strict=False)
        for number in range(len(tree_leaves(value)))
    ]
    state = {one: f"next_{one}" for one in names[len(names) - state_count :]}
    count = len(tree_leaves(result)) - state_count
    output_names = list(outputs) or [
        f"output{number if count > 1 else ''}" for number in range(count)
    ]
    if len(output_names) != count:
        raise BadInput(f"the module has {count} outputs beside its state, not {len(output_names)}")
    flat = _Flat(module, structure, bool(state)).eval()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        with torch.no_grad():
            found = _known_axes(leaves, state_count, layer_sizes)
            found = found or find_axes(flat, leaves, state_count)
        axes = dict(zip(names, found, strict=True))
        hints = Hints(state=state, context=dict(context or {}))
        hints.batch_axes = {one: _axis(free, "batch") for one, free in axes.items()}
        for one in hints.context.keys() & axes.keys():
            hints.context_axes[one] = _context_axis(one, axes[one], hints.context[one])
        states = dict(zip(state, leaves[len(leaves) - state_count :], strict=True))
        hints.initial_state = _initial_state(initial_state, given[-1], states, hints.batch_axes)
        model = _export(flat, leaves, axes, [*output_names, *state.values()], state_count)
    bundle = import_model(model, hints, _report, sample, int8_max_error)
    return f"{name}@{Store(models).publish(name, bundle, promote=promote)}"


def _report(line: str) -> None:
    print(line, file=sys.stderr)


def _export(
    flat: nn.Module,
    leaves: list[Tensor],
    axes: dict[str, dict[int, str]],
    outputs: list[str],
    state_count: int,
) -> onnx.ModelProto:
    """Export the module with as many of its axes free as it allows, and say if time is not."""
    found = list(axes.values())
    time_axes = {name: at for name, free in axes.items() if (at := _axis(free, "time")) is not None}

    def spec(**fixed: int) -> GraphSpec:
        free = {n: {at: k for at, k in one.items() if k not in fixed} for n, one in axes.items()}

        def sample(time: int, batch: int) -> tuple[Tensor, ...]:
            return resized(leaves, found, **{"time": time, "batch": batch} | fixed)

        return GraphSpec(flat, free, outputs, sample)

    def exported(**fixed: int) -> onnx.ModelProto:
        return onnx.load_from_string(export_graph(spec(**fixed)))

    # With a batch of 1, import frees the axis itself or else serves the model unbatched.
    sizes: dict[str, int] = {} if all("batch" in one.values() for one in found) else {"batch": 1}
    if time_axes:
        name, axis = next(iter(time_axes.items()))
        time = leaves[list(axes).index(name)].shape[axis]
        with torch.no_grad():
            loops = loops_over_time(flat, leaves, found, time)
        if not loops:
            with suppress(Exception):  # the forms below are verified too
                return exported(**sizes)
        # Some modules, such as transformers' RWKV, take a single step only with a batch of 1.
        for fixed in [sizes] if sizes else [sizes, {"batch": 1}]:
            with torch.no_grad():
                loop = as_time_loop(flat, resized(leaves, found, **fixed), found, state_count, time)
            if loop is None:
                continue
            with suppress(Exception):
                step = exported(time=1, **fixed)
                if fixed != sizes:
                    step = _with_free_batch(step, spec(time=1, **fixed), axes, loop)
                model = scanned(step, time_axes, state_count, loop.output_axes)
                verify(spec(**fixed), model, _LOOP_SHAPES)
                return model
        _report(
            f"every chunk must have the example's length of {time}: the module cannot be exported "
            "with a free length, whole or as a loop of single steps"
        )
        sizes["time"] = time
    with suppress(Exception):
        return exported(**sizes)
    try:
        return exported(**sizes | {"batch": 1})
    except RecurraError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TrainingFailed(f"the module cannot be exported: {cause}") from error


def _with_free_batch(
    step: onnx.ModelProto, spec: GraphSpec, axes: dict[str, dict[int, str]], loop: TimeLoop
) -> onnx.ModelProto:
    """Free a step graph's batch axis if that can be done, since import does not look in a Scan."""
    batch_axes = {name: _axis(free, "batch") for name, free in axes.items()}
    count = len(loop.output_axes)
    for output, time_axis in zip(step.graph.output, loop.output_axes, strict=False):
        sizes = enumerate(dim.dim_value for dim in output.type.tensor_type.shape.dim)
        batch_axes[output.name] = next((at for at, n in sizes if n == 1 and at != time_axis), None)
    for made, given in zip(reversed(spec.outputs[count:]), reversed(axes), strict=False):
        batch_axes[made] = batch_axes[given]
    streams = [
        {name: value.numpy() for name, value in zip(axes, spec.sample(1, 1), strict=True)}
        for _ in range(STREAMS)
    ]
    try:
        freed = free_batch(relaxed(step), streams, batch_axes, fixed_shapes=True)
    except FrozenBatch as error:
        _report(f"a step cannot take a batch: {error}")
        return step
    for side in "input", "output":  # import needs the sizes that the step declared
        freed.graph.ClearField(side)
        getattr(freed.graph, side).extend(getattr(step.graph, side))
    return freed


def _axis(free: Mapping[int, str], kind: str) -> int | None:
    return next((axis for axis in free if free[axis] == kind), None)


def _context_axis(name: str, free: Mapping[int, str], length: int) -> int:
    """Return an input's time axis, or if its length is fixed, the first beside the batch."""
    if length < 1:
        raise BadInput(f"the context of {name} must be at least 1")
    return int(0 in free) if (axis := _axis(free, "time")) is None else axis


def _initial_state(
    initial: Any, example: Any, states: Mapping[str, Tensor], batch_axes: Mapping[str, int | None]
) -> dict[str, object]:
    """Return one stream's initial state by input name, from the first row of each tensor."""
    if initial is None:
        if any(leaf.any() for leaf in states.values()):
            _report("streams start from zeros, not from the example's state; see initial_state=")
        return {}
    values = _leaves_like(initial, example)
    if [getattr(one, "ndim", None) for one in values] != [one.ndim for one in states.values()]:
        raise BadInput("initial_state must be tensors that are nested and shaped like the state")
    rows: dict[str, object] = {}
    for name, value in zip(states, values, strict=True):
        axis = batch_axes[name]
        row = value if axis is None else value.narrow(axis, 0, 1)
        if not (row == value).all():
            raise BadInput(
                f"the initial state of {name} must be the same in every row, and not NaN"
            )
        rows[name] = row.detach().cpu().numpy()
    return rows


def _leaves_like(tree: Any, like: Any) -> list[Any]:
    """Flatten `tree` in the order of `like`, whose dicts may list the same keys differently."""
    found, order = (
        {keystr(path): leaf for path, leaf in tree_leaves_with_path(one)} for one in (tree, like)
    )
    return [found[key] for key in (order if found.keys() == order.keys() else found)]


def _run_example(module: nn.Module, given: Sequence[Any]) -> tuple[Any, Sequence[int]]:
    """Run the module. Return its result, and the length and batch at any first recurrent layer.

    Each recurrent layer's class is also swapped for one that exports as ONNX's recurrent nodes.
    """
    shapes: list[Sequence[int]] = []

    def note(layer: nn.RNNBase, arguments: tuple[Any, ...]) -> None:
        if isinstance(arguments[0], PackedSequence) or arguments[0].ndim != 3 or layer.proj_size:
            raise BadInput("a recurrent layer must take a padded batch, and have no proj_size")
        shapes.append(arguments[0].shape[:2][:: -1 if layer.batch_first else 1])

    layers = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    with torch.no_grad():
        result = module.__call__(*given)
    if shapes and shapes[0][1] in (1, shapes[0][0]):
        raise BadInput("the example needs a batch that is above 1, and differs from its length")
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        plain = type(layer) in (nn.LSTM, nn.GRU, nn.RNN)
        kind = next(one for one in _NATIVE if isinstance(layer, one))
        layer.__class__ = _NATIVE[kind] if plain else type("Own", (type(layer), _NATIVE[kind]), {})
    return result, shapes[0] if shapes else ()


def _returns_state(given: Sequence[Any], result: Any) -> bool:
    """Return whether the last result has the shapes of the last argument, and so is the state."""
    if len(given) < 2 or not isinstance(result, tuple | list) or len(result) < 2:
        return False
    sides = tree_leaves(given[-1]), _leaves_like(result[-1], given[-1])
    before, after = ([getattr(leaf, "shape", None) for leaf in side] for side in sides)
    return before == after


def _check_no_state_is_lost(
    module: nn.Module, given: int, state_count: int, has_layers: bool
) -> None:
    """Refuse an example that omits the state, or a module that does not return it."""
    if not state_count and not has_layers:
        raise BadInput(
            "the module shows no state: forward(x, state) must return (y, state), with the state "
            "in the example and of the same shapes going out as coming in"
        )
    rest = list(inspect.signature(module.forward).parameters)[given:]
    if not state_count and (
        unused := {"state", "hidden", "h", "hx", "h0", "hc"}.intersection(rest)
    ):
        raise BadInput(
            f"the example leaves out `{unused.pop()}`, so every chunk would start afresh; give it "
            "as zeros"
        )


def _known_axes(leaves: list[Tensor], state_count: int, layer_sizes: Sequence[int]) -> Axes | None:
    """Find every tensor's axes by the length and batch at a recurrent layer, if they show them."""
    if not layer_sizes:
        return None
    time, batch = layer_sizes
    if time == 1 or any(batch not in leaf.shape[:2] for leaf in leaves):
        return None
    sent = len(leaves) - state_count
    return [_axes(leaf, time, batch, number >= sent) for number, leaf in enumerate(leaves)]


def _axes(leaf: Tensor, time: int, batch: int, is_state: bool) -> dict[int, str]:
    """Find a tensor's batch and time axes by their sizes in the example."""
    first = list(leaf.shape[:2])
    if is_state:  # PyTorch's is [layers, batch, hidden]
        return {1 if leaf.ndim == 3 and first[1] == batch else first.index(batch): "batch"}
    timed = [axis for axis, size in enumerate(leaf.shape) if size == time]
    return {first.index(batch): "batch"} | dict.fromkeys(timed[:1], "time")


class _Flat(nn.Module):
    """Wraps a module so that its nested arguments and results are flat tuples of tensors."""

    def __init__(self, inner: nn.Module, structure: TreeSpec, stateful: bool) -> None:
        super().__init__()
        self.inner, self.stateful = inner, stateful
        self.nest: Callable[[list[Tensor]], Any] = lambda leaves: tree_unflatten(leaves, structure)

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        given = self.nest([leaf.clone() for leaf in leaves])  # the module may write to its state
        result = self.inner(*given)
        if not self.stateful:
            return tuple(tree_leaves(result))
        state = _leaves_like(result[-1], self.nest(list(leaves))[-1])
        # With copies, an output that is also the state has a name of its own in the graph.
        return *(one.clone() for one in tree_leaves(result[:-1])), *state


def _native(kind: type[nn.RNNBase], cell: str) -> type[nn.RNNBase]:
    """Return a subclass of a PyTorch recurrent layer that exports as ONNX's recurrent nodes."""

    class Native(kind):  # type: ignore[valid-type,misc]
        def forward(self, input: Tensor, hx: Any = None) -> Any:
            if not torch.onnx.is_in_onnx_export():
                return super().forward(input, hx)
            return _as_nodes(self, cell, input, hx)

    return Native


def _as_nodes(layer: nn.RNNBase, cell: str, x: Tensor, hx: Any) -> Any:
    """Stand in for the layer's `forward` during export, with one ONNX node for each depth."""
    x = x.transpose(0, 1) if layer.batch_first else x
    ways = ["", "_reverse"][: 1 + layer.bidirectional]
    zeros = x.new_zeros(layer.num_layers * len(ways), x.shape[1], layer.hidden_size)
    before = [zeros] * (1 + (cell == "lstm")) if hx is None else tree_leaves(hx)
    cell = "relu" if layer.mode == "RNN_RELU" else cell
    after = []
    for depth in range(layer.num_layers):
        own = [part[depth * len(ways) : (depth + 1) * len(ways)] for part in before]
        y, *own = recurrent_node(cell, [(layer, f"l{depth}{way}") for way in ways], x, None, own)
        x = y.transpose(1, 2).flatten(2)
        after.append(own)
    state = tuple(torch.cat(parts) for parts in zip(*after, strict=True))
    return x.transpose(0, 1) if layer.batch_first else x, state if cell == "lstm" else state[0]


_NATIVE = {kind: _native(kind, kind.__name__.lower()) for kind in (nn.LSTM, nn.GRU, nn.RNN)}
