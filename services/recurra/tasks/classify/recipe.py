"""The text classifier's settings. `docs/classification.md` explains each."""

from recurra.recipes.pooling import PoolingRecipe
from recurra.recipes.text import WordRecipe


class ClassifyRecipe(PoolingRecipe, WordRecipe):
    """The settings of a classifier whose inputs are words."""

    text_column: str = ""
