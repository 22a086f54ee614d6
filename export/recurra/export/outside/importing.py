"""Importing an outside ONNX model as a verified bundle, ready to publish.

A model seldom declares its batch axes, so each candidate assignment is run. The one that is kept
gives, in a batch and in the served form, what the untouched model gives each stream alone.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
import onnx

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_STATE_BYTES
from recurra.export.compare import gap
from recurra.export.outside import reading, running
from recurra.export.outside.batching import FrozenBatch, free_batch
from recurra.export.outside.int8_check import int8_passes
from recurra.export.outside.pairing import with_state
from recurra.export.outside.recurrences import Recurrences
from recurra.export.outside.roles import Roles, candidate_roles, check_hints
from recurra.export.outside.running import STREAMS, Chunks
from recurra.export.outside.wrapping import wrap
from recurra.kinds.signature import FREE, TASK, Hints, Port, Signature
from recurra.runtime.device import Device
from recurra.runtime.optimize.passes import apply, choose_passes
from recurra.runtime.session import Array, Graph
from recurra.store.manifest import Bundle, Manifest, checksum

_TOLERANCE = {"float16": 1e-2}  # and 1e-4 for the rest
INT8_MAX_ERROR = 0.01
_DEQUANTIZED_TOLERANCE = 0.05  # the file rounds its activations, and its float form does not
_MAX_FREED = 4  # choices of batch axes for which to try freeing the batch
_OTHER_LENGTHS = 3  # at which to check a freed graph


class _Trial(NamedTuple):
    """A candidate assignment of batch axes that runs, with each stream's outputs when alone."""

    roles: Roles
    chunks: Chunks
    alone: list[list[dict[str, Array]]]  # by stream, and then by step


class _Served(NamedTuple):
    """The wrapped model, with the trial that it passed and every output's description."""

    trial: _Trial
    ports: list[Port]
    model: onnx.ModelProto
    batched: bool


def import_model(
    model: onnx.ModelProto,
    hints: Hints,
    report: Callable[[str], object],
    sample: Mapping[str, Array] | None = None,
    int8_max_error: float = INT8_MAX_ERROR,
) -> Bundle:
    """Find the model's state and batch axes, wrap it for serving, and verify the result.

    Findings are passed to `report`, a line each. With a `sample` of real chunks, int8 is turned on
    if its error there is within `int8_max_error`.
    """
    try:
        original = Graph(model, Device())
    except Exception as error:
        raise BadInput(f"ONNX Runtime cannot load the model: {_cause(error)}") from error
    check_hints(*reading.declared(model), hints)
    model, hints = with_state(model, hints, report)
    if hints.exposed:
        original = Graph(model, Device())
    inner = reading.relaxed(model)
    candidates = list(candidate_roles(*reading.declared(model), hints))
    if floating := _dequantized(original, inner, candidates, sample or {}, report):
        inner, original = floating, Graph(floating, Device())
    relaxed = Graph(inner, Device())
    trial, ports, wrapped, batched = _served_form(
        original, inner, relaxed, candidates, sample or {}, report
    )
    roles = trial.roles
    if hints.exposed:
        _check_against_whole(inner, relaxed, trial, report)
    signature = Signature(
        inputs=roles.sent,
        outputs=[_as_declared(port, roles) for port in ports[: len(roles.outputs)]],
        state=roles.pairs,
        stateful=roles.stateful,
        batched=batched,
        sample_shapes=[one.shape[2:] for one in trial.chunks],
    )
    batch = STREAMS if batched else 1
    signature.passes = choose_passes(
        wrapped, lambda faster: _matches_original(faster, trial, ports, batch), int8=False
    )
    int8 = False
    if sample:
        with_int8 = int8_passes(wrapped, signature.passes, roles, sample, int8_max_error, report)
        int8, signature.passes = with_int8 is not None, with_int8 or signature.passes
    report(f"takes {', '.join(map(str, signature.inputs))}")
    report(f"gives {', '.join(map(str, signature.outputs))}")
    if (size := _state_bytes(wrapped)) > MAX_STATE_BYTES:
        report(
            f"its streams cannot be resumed: each has {size:,} bytes of state, and the limit for "
            f"a checkpoint is {MAX_STATE_BYTES:,}; open them with resume_timeout_s=0"
        )
    files = {"step.onnx": wrapped.SerializeToString()}
    checksums = {name: checksum(data) for name, data in files.items()}
    recipe = signature.model_dump(mode="json")
    return Bundle(Manifest(task=TASK, recipe=recipe, int8=int8, files=checksums), files)


def _dequantized(
    original: Graph,
    model: onnx.ModelProto,
    candidates: Iterable[Roles],
    sample: Mapping[str, Array],
    report: Callable[[str], object],
) -> onnx.ModelProto | None:
    """Return the float form of a file that comes quantised, if it is near the file's answers."""
    if (floating := apply(model, ["dequantize"])) is model:
        return None
    floating = reading.relaxed(floating)
    graph, failures = Graph(floating, Device()), list[str]()
    for roles in candidates:
        if trial := _try_alone(original, roles, sample, failures):
            steps = running.run_original(graph, roles, [one[:, :1] for one in trial.chunks])
            pairs = zip(steps, trial.alone[0], strict=True)
            error = max(gap(got[name], wanted[name]) for got, wanted in pairs for name in wanted)
            if not error <= _DEQUANTIZED_TOLERANCE:
                break
            report(
                "the file comes quantised, with scales that a batch would share; its weights are "
                f"served in float form, which differs from the file by {error:.2g}"
            )
            return floating
    return None


def _served_form(
    original: Graph,
    inner: onnx.ModelProto,
    relaxed: Graph,
    candidates: Iterable[Roles],
    sample: Mapping[str, Array],
    report: Callable[[str], object],
) -> _Served:
    """Wrap the model batched as it is, or else with its batch axis freed, or else unbatched."""
    trials, failures = list[_Trial](), list[str]()
    for roles in candidates:
        if trial := _try_alone(original, roles, sample, failures):
            trials.append(trial)
            with suppress(Exception):
                return _batched(inner, relaxed, trial)
    if not trials:
        raise BadInput(
            f"the model does not run: {failures[0]}; --shape, --constant or --sample may help"
        )
    causes = []
    # A batch could be moved to a free time axis too, but that would fix the chunks' length.
    freeable = sorted(filter(_has_batch_axes, trials), key=_free_axes, reverse=True)
    for trial in freeable[:_MAX_FREED]:
        try:
            return _freed(original, inner, trial)
        except FrozenBatch as error:
            causes.append(f": {error}")
        except Exception:
            continue
    first, ports = trials[0], _single_ports(trials[0])
    if not _matches_original(wrapped := wrap(inner, first.roles, ports), first, ports, 1):
        raise BadInput("the model does not give the same answer twice, so it cannot be checked")
    cause = causes[0] if causes else "" if freeable else ": an input has no batch axis"
    report(
        f"in a batch the model does not answer as it does alone, so it is served unbatched{cause}"
    )
    return _Served(first, ports, wrapped, batched=False)


def _batched(model: onnx.ModelProto, graph: Graph, trial: _Trial) -> _Served:
    """Wrap the model for batches. Raise unless a batch gives what the file gives each stream."""
    ports = _batched_ports(graph, trial)
    if not _matches_original(wrapped := wrap(model, trial.roles, ports), trial, ports, STREAMS):
        raise ValueError("a batch answers differently")
    return _Served(trial, ports, wrapped, batched=True)


def _freed(original: Graph, model: onnx.ModelProto, trial: _Trial) -> _Served:
    """Free the model's batch axis and wrap it. Raise unless it holds at other sizes too."""
    roles = trial.roles
    axes = {port.name: port.batch_axis for port in (*roles.sent, *roles.state, *roles.controls)}
    axes |= {made: axes[given] for given, made in roles.pairs.items()}
    axes |= {
        one.name: roles.hints.batch_axes.get(one.name)
        for one in roles.outputs
        if one.name not in axes
    }
    streams = [  # the last step's inputs, whose state differs between the streams
        running.original_steps(original, roles, [one[:, n : n + 1] for one in trial.chunks])[-1]
        for n in range(STREAMS)
    ]
    fixed = not any(FREE in port.shape for port in roles.sent)
    freed = free_batch(model, [step.inputs for step in streams], axes, fixed_shapes=fixed)
    served = _batched(freed, graph := Graph(freed, Device()), trial)
    others = [trial]
    if not fixed:
        for chunks in islice(running.trial_chunks(roles, {}), _OTHER_LENGTHS):
            with suppress(Exception):  # the file itself does not take this length
                others.append(_run_alone(original, roles, chunks))
    for other in others:
        ports = _batched_ports(graph, other)
        if not all(_matches_original(served.model, other, ports, n) for n in (1, STREAMS)):
            raise ValueError("it answers differently at another size")
    return served


def _has_batch_axes(trial: _Trial) -> bool:
    roles = trial.roles
    return all(port.batch_axis is not None for port in (*roles.sent, *roles.state, *roles.controls))


def _free_axes(trial: _Trial) -> int:
    """Count the free axes of a stream's inputs on which the model has run with a length above 1."""
    return sum(
        size == FREE and tried > 1
        for port, chunks in zip(trial.roles.sent, trial.chunks, strict=True)
        for size, tried in zip(port.shape, chunks.shape[2:], strict=True)
    )


def _run_alone(graph: Graph, roles: Roles, chunks: Chunks) -> _Trial:
    streams = ([one[:, n : n + 1] for one in chunks] for n in range(STREAMS))
    return _Trial(roles, chunks, [running.run_original(graph, roles, one) for one in streams])


def _state_bytes(wrapped: onnx.ModelProto) -> int:
    """Return the size of one stream's row of float32 state."""
    state = reading.declared(wrapped)[0].get("state")
    return 4 * state.shape[1] if state and state.shape else 0


def _cause(error: Exception) -> str:
    """Return an ONNX Runtime error's message on one short line, without its preamble."""
    return " ".join(str(error).rpartition("Status Message: ")[2].split())[:400]


def _try_alone(
    graph: Graph, roles: Roles, sample: Mapping[str, Array], failures: list[str]
) -> _Trial | None:
    """Run each trial stream alone. If no chunks run, add why to `failures` and return None."""
    try:
        for chunks in running.trial_chunks(roles, sample):
            try:
                return _run_alone(graph, roles, chunks)
            except Exception as error:
                failures.append(_cause(error))
        failures.append("its inputs are too large to try")
    except BadInput as error:
        failures.append(str(error))
    return None


def _port(name: str, value: Array, axis: int | None) -> Port:
    """Describe one stream's part of an output, given its value and its batch axis."""
    shape = tuple(size for at, size in enumerate(value.shape) if at != axis)
    return Port(name=name, dtype=value.dtype.name, shape=shape, batch_axis=axis)


def _batched_ports(graph: Graph, trial: _Trial) -> list[Port]:
    """Describe the outputs for batching. Raise unless just one axis of each grows with it."""
    roles, ports = trial.roles, []
    if not _has_batch_axes(trial):
        raise ValueError("an input has no batch axis")
    together = running.run_original(graph, roles, [one[:1] for one in trial.chunks])[0]
    for name, value in trial.alone[0][0].items():
        (axis,) = np.flatnonzero(np.array(value.shape) != together[name].shape).tolist()
        ports.append(_port(name, value, axis))
    return ports


def _single_ports(trial: _Trial) -> list[Port]:
    """Describe the outputs for unbatched serving.

    Without a hint, an output's batch axis is taken to be that of its state, or of the first input.
    """
    roles, ports = trial.roles, []
    like = {roles.pairs[port.name]: port for port in roles.state}
    for name, value in trial.alone[0][0].items():
        axis = roles.hints.batch_axes.get(name, like.get(name, roles.sent[0]).batch_axis)
        single = axis is not None and value.shape[axis : axis + 1] == (1,)
        ports.append(_port(name, value, axis if single else None))
    return ports


def _matches_original(model: onnx.ModelProto, trial: _Trial, ports: list[Port], batch: int) -> bool:
    """Return whether the wrapped model, `batch` streams at a time, gives the trial's outputs."""
    graph = Graph(model, Device())
    for first in range(0, STREAMS, batch):
        chunks = [one[:, first : first + batch] for one in trial.chunks]
        for port, got in zip(ports, running.run_wrapped(graph, trial.roles, chunks), strict=False):
            streams = trial.alone[first : first + batch]
            wanted = [[step[port.name].reshape(port.shape) for step in steps] for steps in streams]
            if not _close(got, np.array(wanted).swapaxes(0, 1)):
                return False
    return True


def _close(got: Array, wanted: Array) -> bool:
    return gap(*map(np.nan_to_num, (got, wanted))) <= _TOLERANCE.get(wanted.dtype.name, 1e-4)


def _check_against_whole(
    model: onnx.ModelProto, graph: Graph, trial: _Trial, report: Callable[[str], object]
) -> None:
    """Refuse a model whose exposed state does not make a stream equal to the whole sequence."""
    steps, wholes = trial.alone[0], []
    for chunks in running.joined_chunks([one[:, :1] for one in trial.chunks]):
        with suppress(Exception):  # that axis is not time, or the model fixes its length
            wholes += running.run_original(graph, trial.roles, chunks)
    for whole in wholes:
        if all(_continues([step[name] for step in steps], whole[name]) for name in whole):
            return
    if wholes or not all(slot.forward for slot in Recurrences(model.graph, ()).slots):
        raise BadInput(
            "even with its recurrent state kept, a stream would not equal the whole sequence: the "
            "model also looks across time in another way, such as a backward layer, a convolution "
            "or pooling. For a convolution over its input, --context may help. Otherwise export it "
            "with all of its state as inputs and outputs, or add --state none"
        )
    report("the model does not run on joined chunks, so a stream was not checked against the whole")


def _continues(parts: list[Array], whole: Array) -> bool:
    """Return whether a whole sequence's output is the chunks' outputs joined, or the last one."""
    grown = [axis for axis, size in enumerate(whole.shape) if (size,) != parts[0].shape[axis:][:1]]
    if whole.ndim != parts[0].ndim or len(grown) > 1:
        return False
    return _close(np.concatenate(parts, grown[0]) if grown else parts[-1], whole)


def _as_declared(port: Port, roles: Roles) -> Port:
    """Free the axes of an output that the model declares dynamic, if any input has a free axis."""
    (one,) = [one for one in roles.outputs if one.name == port.name]
    if not any(FREE in sent.shape for sent in roles.sent):
        return port
    sizes = [size for at, size in enumerate(one.shape or ()) if at != port.batch_axis]
    known = len(sizes) == len(port.shape)
    return port.model_copy(update={"shape": tuple(sizes) if known else (FREE,) * len(port.shape)})
