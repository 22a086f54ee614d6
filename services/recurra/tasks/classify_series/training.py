"""Training a classifier of time series: scaling and encoding its examples."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from recurra.core.errors import BadInput
from recurra.core.limits import MAX_CLASSIFIED_ROWS
from recurra.series.scaling import Scaling, fit_scale
from recurra.tasks.classify_series.data import Example
from recurra.tasks.classify_series.recipe import Fitted, SeriesClassifyRecipe
from recurra.trainables.classifier import ClassifierTraining, EncodedSequences
from recurra.trainables.pooling_network import ClassifyNetwork


def fit_preprocessing(
    recipe: SeriesClassifyRecipe, train: Sequence[Example], dev: Sequence[Example]
) -> tuple[SeriesClassifyRecipe, Sequence[Example], Sequence[Example]]:
    """Store the training set's columns, scaling and classes in the recipe."""
    columns, classes = train[0].columns, sorted({one.label for one in train})
    if dev[0].columns != columns:
        raise BadInput(f"the dev file's columns must be {', '.join(columns)}, in that order")
    mean, scale = fit_scale(np.concatenate([one.rows for one in train]), columns)
    fitted = Fitted(columns=columns, mean=mean, scale=scale, classes=classes)
    return recipe.model_copy(update={"fitted": fitted}), train, dev


class SeriesClassifyTraining(ClassifierTraining):
    """The series classifier's `Trainable`."""

    def __init__(
        self,
        recipe: SeriesClassifyRecipe,
        train: Sequence[Example],
        dev: Sequence[Example],
        base: Mapping[str, bytes] | None = None,
    ):
        super().__init__(recipe, [one.label for one in train])
        fitted = recipe.fitted
        assert fitted
        if new := [label for label in self.classes if label not in fitted.classes]:
            raise BadInput(
                f"fine-tuning keeps the model's labels, and {new[0]!r} is not among them"
            )
        if (longest := max(len(one.rows) for one in (*train, *dev))) > MAX_CLASSIFIED_ROWS:
            raise BadInput(f"a series has {longest:,} rows; the limit is {MAX_CLASSIFIED_ROWS:,}")
        scaling, width = Scaling(fitted.columns, fitted.mean, fitted.scale), 2 * len(fitted.columns)
        self._train, self._dev = (
            EncodedSequences(
                [torch.from_numpy(scaling.scaled(np.asarray(one.rows))) for one in part],
                [one.label for one in part],
                fitted.classes,
                recipe,
            )
            for part in (train, dev)
        )
        embedding = torch.nn.Linear(width, recipe.embedding)
        self.network = ClassifyNetwork(recipe, embedding, width, len(fitted.classes))
        self.summary += f"; from {', '.join(fitted.columns):.300}"

    def codec_files(self) -> dict[str, bytes]:
        """Return no files, since the recipe holds the scaling."""
        return {}
