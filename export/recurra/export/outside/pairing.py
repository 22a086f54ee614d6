"""Deciding which output feeds which input as state, by the graph's structure.

Names and order never make a pair: an LSTM's `h` and `c` have one shape, and exporters name them
as they please. A name can only raise a doubt, which the user is then asked to resolve.
"""

import difflib
import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import onnx

from recurra.core.errors import BadInput
from recurra.export.outside.exposing import expose
from recurra.export.outside.reading import could_pair, declared, inlined
from recurra.export.outside.recurrences import Recurrences, Slot
from recurra.kinds.signature import Hints

_STATE_NAME = re.compile(r"state|hidden|cache|memory|cell|(^|[^a-z])[hc]([x0-9]|[^a-z]|$)")
_DIRECTION = re.compile(r"(?<![a-z])(in|out|input|output|next|new|prev|last|init(ial)?)(?![a-z])")
_MAX_LISTED_CHARACTERS = 2000

Candidates = dict[str, list[str]]  # for each input, the outputs that may be its next value


def with_state(
    model: onnx.ModelProto, hints: Hints, report: Callable[[str], object]
) -> tuple[onnx.ModelProto, Hints]:
    """Return the model and its hints with the state decided, or refuse with what to choose from.

    With `auto_state`, the model returned has inputs and outputs for the state that it hid.
    """
    model = inlined(model)
    structure = _Structure(model, hints)
    if hints.state is not None and not hints.auto_state:
        structure.check(hints.state)
        if hidden := structure.hidden_slots():
            report(f"its {hidden[0].node.operator} has no state input, so each chunk starts afresh")
        return model, hints
    pairs, doubts = structure.pairs()
    if doubts:
        choices = ", ".join(f"{given}={'|'.join(made)}" for given, made in doubts.items())
        raise BadInput(
            "the model seems to carry state, but its graph does not settle which output feeds "
            f"which input. The candidates are {choices:.{_MAX_LISTED_CHARACTERS}}"
            + (f", beside {_flags(pairs)}" if pairs else "")
            + ". Name every pair with --state INPUT=OUTPUT, or else add --state none"
        )
    structure.check_all_is_kept(pairs)
    hidden = structure.hidden_slots()
    if hints.auto_state:
        if not pairs and not hidden:
            raise BadInput(
                "the graph shows no state; name the pairs with --state INPUT=OUTPUT, or else add "
                "--state none"
            )
        model, hints = expose(model, replace(hints, state=pairs), hidden)
        report("state: " + ", ".join(map("=".join, (hints.state or {}).items())))
    elif hidden:
        raise BadInput(
            f"the model seems to carry state: its {hidden[0].node.operator} has no state input, "
            "and would forget everything at each chunk; add --state auto to keep its state, or "
            "else --state none"
        )
    elif pairs:
        raise BadInput(
            f"the model seems to carry state; add {_flags(pairs)} (or --state auto), or else "
            "--state none"
        )
    return model, hints


def _flags(pairs: Mapping[str, str]) -> str:
    """Write pairs as the command-line flags that would name them."""
    return " ".join(f"--state {given}={made}" for given, made in pairs.items())


class _Structure:
    """Finds and checks state pairs from the recurrences in a model's graph."""

    def __init__(self, model: onnx.ModelProto, hints: Hints) -> None:
        self._inputs, self._outputs = declared(model)
        live = [name for name in self._inputs if name not in hints.constants]
        self._free = [name for name in live if name not in {*hints.context, *hints.controls}]
        self._most_pairs = len(self._free) - (not hints.context)  # a stream has to send something
        self._found = Recurrences(model.graph, live)
        self._flow = self._found.flow

    def pairs(self) -> tuple[dict[str, str], Candidates]:
        """Return the pairs that the structure decides, and the candidates that it leaves open."""
        found, pairs, doubts = self._found, dict[str, str](), Candidates()
        # The surest evidence first. A model whose only output is a sum is no accumulator.
        kinds = [found.after_nodes, found.after_cells, found.after_any]
        for later in kinds if len(self._outputs) > 1 else kinds[:2]:
            if len(pairs) < self._most_pairs:
                taken = {*pairs.values(), *(made for some in doubts.values() for made in some)}
                candidates = {
                    given: self._distinct(given, self._fitting(given, later(given) - taken))
                    for given in self._free
                    if given not in pairs and given not in doubts
                }
                decided, left = _eliminate(candidates)
                if len(pairs) + len(decided) > self._most_pairs:
                    decided, left = {}, {given: made for given, made in candidates.items() if made}
                pairs |= decided
                doubts |= left
        unpaired = [name for name in self._free if name not in pairs]
        for given, made in list(pairs.items()):
            rivals = found.rivals(given, made)
            if rivalled := [n for n in unpaired if n in rivals and self._fitting(n, {made})]:
                del pairs[given]
                doubts |= {name: [*doubts.get(name, []), made] for name in [given, *rivalled]}
        if not doubts and len(pairs) < self._most_pairs:
            doubts = self._lookalikes(pairs)
        return {given: pairs[given] for given in self._free if given in pairs}, doubts

    def check(self, pairs: Mapping[str, str]) -> None:
        """Refuse pairs of the user's that the structure contradicts."""
        found = self._found
        later = {given: self._fitting(given, found.after_any(given)) for given in self._free}
        for given, made in pairs.items():
            if not later[given] or made in later[given] or made in found.sequences(given):
                continue
            certain = self._fitting(given, found.after_nodes(given))
            if certain or any(made in others for others in later.values()):
                raise BadInput(
                    f"the state cannot go from {made} to {given}: in the model's graph, the next "
                    f"value of {given} is {' or '.join(certain or later[given])}"
                )

    def hidden_slots(self) -> list[Slot]:
        """Return the state of one-way nodes and loops that starts from a constant at each run."""
        slots = self._found.slots
        return [slot for slot in slots if slot.forward and not self._flow.sources(slot.initial)]

    def check_all_is_kept(self, pairs: Mapping[str, str]) -> None:
        """Refuse a model with a recurrence that is neither in `pairs` nor can be exposed."""
        flow, found, hidden = self._flow, self._found, self.hidden_slots()
        for slot in found.slots:
            sources = flow.sources(slot.initial)
            if slot.forward and sources and not sources & pairs.keys():
                raise BadInput(
                    f"the model seems to carry state: its {slot.node.operator} starts from "
                    f"{' and '.join(sorted(sources))}, but no output is that state's next value. "
                    "Export it with its final state as outputs, name the pairs with --state "
                    "INPUT=OUTPUT, or else add --state none"
                )
        if any(slot.node.in_branch for slot in hidden) or (not pairs and found.has_unrolled_cell()):
            raise BadInput(
                "the model seems to carry state that import cannot reach, in a branch or an "
                "unrolled cell, and would forget it at each chunk. Export it with its state as "
                "inputs and outputs, or else add --state none"
            )

    def _fitting(self, given: str, among: set[str]) -> list[str]:
        """Return the outputs in `among` whose type and shape could match the input `given`."""
        one = self._inputs[given]
        return [n for n, made in self._outputs.items() if n in among and could_pair(one, made)]

    def _distinct(self, given: str, outputs: list[str]) -> list[str]:
        """Keep one of each set of outputs that are the same value.

        Any would give the same answers. The one named most like the input is kept as state, so
        that clients still get the other.
        """

        def likeness(made: str) -> float:
            return difflib.SequenceMatcher(None, _bare(given), _bare(made)).ratio()

        same = {self._flow.before_reshapes(made): made for made in sorted(outputs, key=likeness)}
        return [made for made in outputs if made in same.values()]

    def _lookalikes(self, pairs: Mapping[str, str]) -> Candidates:
        """Return the other inputs and outputs that may be state in some form that is not known."""
        flow, left = self._flow, self._outputs.keys() - pairs.values()

        def suspect(given: str, made: str) -> bool:
            if _STATE_NAME.search(given.lower()) or "" != _bare(given) == _bare(made):
                return True
            sources = flow.sources(made)
            updated = given in sources or flow.origins(made) <= sources  # or a delayed input
            used = any(given in flow.sources(answer) for answer in left - {made})
            return updated and used and bool(sources - {given})

        candidates = {
            given: [made for made in self._fitting(given, left) if suspect(given, made)]
            for given in self._free
            if given not in pairs and (len(left) > 1 or not pairs)
        }
        return {given: made for given, made in candidates.items() if made}


def _eliminate(candidates: Candidates) -> tuple[dict[str, str], Candidates]:
    """Pair each input that alone has no other output to take. Return those, and what is left."""
    pairs: dict[str, str] = {}
    while True:
        left = {
            given: rest
            for given, outputs in candidates.items()
            if given not in pairs and (rest := [n for n in outputs if n not in pairs.values()])
        }
        choices = list(left.values())
        forced = {g: made[0] for g, made in left.items() if choices.count(made) == len(made) == 1}
        if not forced:
            return pairs, left
        pairs |= forced


def _bare(name: str) -> str:
    """Return the name without words such as `in` and `next`."""
    return re.sub(r"[\W_]+", "", _DIRECTION.sub("", name.lower()))
