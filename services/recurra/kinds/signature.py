"""An imported model's inputs and outputs, and the hints that its user gives to the importer."""

from dataclasses import dataclass, field

from pydantic import BaseModel

TASK = "imported"
FREE = -1  # an axis of any length


class Port(BaseModel):
    """One input or output tensor of a model, as a single stream sees it."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # with no batch axis
    batch_axis: int | None  # the original model's batch axis, if it has one

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)}"


class Signature(BaseModel):
    """The tensors that an imported model takes and gives, and how it may be run."""

    inputs: list[Port]
    outputs: list[Port]
    state: dict[str, str]  # the output that feeds each state input
    stateful: bool  # whether it has such state, or context
    batched: bool  # whether several streams can share one run
    sample_shapes: list[tuple[int, ...]]  # of inputs that it is known to run on
    one_step: bool = False  # whether its recurrent nodes only ever take one step
    passes: list[str] | None = None  # the graph passes that import verified, if it chose any

    @property
    def input_dtypes(self) -> dict[str, str]:
        """The dtype of each input, by name."""
        return {port.name: port.dtype for port in self.inputs}


@dataclass
class Hints:
    """What a user tells the importer, by input name. `docs/importing.md` explains each field."""

    state: dict[str, str] | None = None  # None if the user has not said
    auto_state: bool = False  # whether to take the state from the graph's structure instead
    exposed: list[str] = field(default_factory=list)  # the state inputs that import itself added
    constants: dict[str, object] = field(default_factory=dict)
    # What a state input starts from, if not zeros: a number, nested lists, an array or bytes.
    initial_state: dict[str, object] = field(default_factory=dict)
    context: dict[str, int] = field(default_factory=dict)
    context_axes: dict[str, int] = field(default_factory=dict)  # the model's; the last if not given
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    batch_axes: dict[str, int | None] = field(default_factory=dict)
    # Inputs that the server fills in: their value in a stream's first chunk, and in the others.
    controls: dict[str, tuple[float, float]] = field(default_factory=dict)
