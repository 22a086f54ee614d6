"""Publishing a user's own PyTorch module as a model that takes and returns tensors."""

import copy
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from recurra.core.errors import BadInput, RecurraError, TrainingFailed
from recurra.export.from_torch import export_graph
from recurra.export.outside.importing import import_model
from recurra.export.spec import GraphSpec
from recurra.kinds.signature import Hints
from recurra.nn.stack import recurrent_node
from recurra.store.store import Store, check_name


def publish(
    module: nn.Module,
    example: Tensor | Sequence[Any],
    name: str,
    *,
    models: str | Path = "models",
    outputs: Sequence[str] = (),
    promote: bool = True,
) -> str:
    """Export `module`, verify it against PyTorch, publish it, and return NAME@VERSION.

    `example` is what `forward` takes, with a batch and a length that differ and are above 1. If
    the last thing that `forward` returns is shaped like its last argument, that is the state.
    """
    check_name(name)
    module = copy.deepcopy(module).cpu().eval()
    given = [example] if isinstance(example, Tensor) else list(example)
    leaves, structure = tree_flatten(given)
    if not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise BadInput("the example holds tensors only; give the state too, as zeros")
    leaves = [leaf.detach().cpu() for leaf in leaves]
    result, time, batch = _run_example(module, tree_unflatten(leaves, structure))
    state_count = len(tree_leaves(given[-1])) if _returns_state(given, result) else 0
    _check_no_state_is_lost(module, len(given), state_count)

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
    axes = {n: _axes(leaf, time, batch, n in state) for n, leaf in zip(names, leaves, strict=True)}

    def sample(time: int, batch: int) -> tuple[Tensor, ...]:
        """Resample the example's own values into another shape, so that its ids stay valid."""
        sizes, made = {"time": time, "batch": batch}, []
        for leaf, free in zip(leaves, axes.values(), strict=True):
            for axis, kind in free.items():
                leaf = leaf.index_select(axis, torch.randint(leaf.shape[axis], (sizes[kind],)))
            made.append(leaf + torch.rand_like(leaf) / 4 if leaf.is_floating_point() else leaf)
        return tuple(made)

    spec = GraphSpec(_Flat(module, structure), axes, [*output_names, *state.values()], sample)
    try:
        with torch.random.fork_rng(devices=[]):
            model = onnx.load_from_string(export_graph(spec))
    except RecurraError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise TrainingFailed(f"the module cannot be exported with free axes: {cause}") from error
    bundle = import_model(model, Hints(state=state), lambda line: print(line, file=sys.stderr))
    return f"{name}@{Store(models).publish(name, bundle, promote=promote)}"


def _run_example(module: nn.Module, given: Sequence[Any]) -> tuple[Any, int, int]:
    """Run the module. Return its result, and the length and batch at its first recurrent layer.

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
    if not shapes:
        raise BadInput("the module runs no nn.LSTM, nn.GRU or nn.RNN")
    if len({1, *shapes[0]}) < 3:
        raise BadInput("the example needs a batch and a length that differ and are above 1")
    for layer, hook in zip(layers, hooks, strict=True):
        hook.remove()
        plain = type(layer) in (nn.LSTM, nn.GRU, nn.RNN)
        kind = next(one for one in _NATIVE if isinstance(layer, one))
        layer.__class__ = _NATIVE[kind] if plain else type("Own", (type(layer), _NATIVE[kind]), {})
    return result, shapes[0][0], shapes[0][1]


def _returns_state(given: Sequence[Any], result: Any) -> bool:
    """Return whether the last result has the shapes of the last argument, and so is the state."""
    if len(given) < 2 or not isinstance(result, tuple | list) or len(result) < 2:
        return False
    before, after = ([leaf.shape for leaf in tree_leaves(side[-1])] for side in (given, result))
    return before == after


def _check_no_state_is_lost(module: nn.Module, given: int, state_count: int) -> None:
    """Refuse an example that omits an optional argument which is named like a state."""
    rest = list(inspect.signature(module.forward).parameters)[given:]
    if not state_count and (
        unused := {"state", "hidden", "h", "hx", "h0", "hc"}.intersection(rest)
    ):
        raise BadInput(
            f"the example leaves out `{unused.pop()}`, so every chunk would start afresh; give it "
            "as zeros"
        )


def _axes(leaf: Tensor, time: int, batch: int, is_state: bool) -> dict[int, str]:
    """Find a tensor's batch and time axes by their sizes in the example."""
    first = list(leaf.shape[:2])
    if batch not in first:
        raise BadInput(
            f"a tensor of shape {list(leaf.shape)} has no batch of {batch} in its first two axes"
        )
    if is_state:  # PyTorch's is [layers, batch, hidden]
        return {1 if leaf.ndim == 3 and first[1] == batch else first.index(batch): "batch"}
    timed = [axis for axis, size in enumerate(leaf.shape) if size == time]
    return {first.index(batch): "batch"} | dict.fromkeys(timed[:1], "time")


class _Flat(nn.Module):
    """Wraps a module so that its nested arguments and results are flat tuples of tensors."""

    def __init__(self, inner: nn.Module, structure: TreeSpec) -> None:
        super().__init__()
        self.inner = inner
        self.nest: Callable[[list[Tensor]], Any] = lambda leaves: tree_unflatten(leaves, structure)

    def forward(self, *leaves: Tensor) -> tuple[Tensor, ...]:
        return tuple(tree_leaves(self.inner(*self.nest(list(leaves)))))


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
