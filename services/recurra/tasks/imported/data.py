"""Reading an imported model's files: a JSON object a line, with nested lists for each input."""

from collections.abc import Iterator

from recurra.core.errors import BadInput
from recurra.io.files import read_lines
from recurra.kinds.signature import Signature
from recurra.kinds.tensors import TENSORS, Tensors
from recurra.recipes.base import Recipe
from recurra.tasks.base import Input
from recurra.tasks.rendering import tensors_line


class ImportedRecipe(Signature, Recipe):
    """The model's signature, as `recurra import` stores it. No training setting applies."""


def read_inputs(source: str, recipe: ImportedRecipe) -> Iterator[Input]:
    """Read each line as a separate input."""
    return (Input(chunk, tensors_line, place) for place, chunk in _parsed_lines(source, recipe))


def read_chunks(source: str, recipe: ImportedRecipe) -> Iterator[Tensors]:
    """Read each line as the next chunk of one stream."""
    return (chunk for _, chunk in _parsed_lines(source, recipe))


def _parsed_lines(source: str, recipe: ImportedRecipe) -> Iterator[tuple[str, Tensors]]:
    """Yield the place and the tensors of each line that is not blank."""
    for number, line in read_lines(source, recipe.encoding):
        if line.strip():
            place = f"{source}:{number}"
            try:
                yield place, TENSORS.from_body(line, recipe.input_dtypes)
            except BadInput as error:
                raise BadInput(f"{place}: {error}") from None
