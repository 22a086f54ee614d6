"""The declaration of the `classify_series` task."""

from collections.abc import Sequence

from recurra.api.model_info import Usage
from recurra.core.limits import MAX_CLASSIFIED_ROWS
from recurra.kinds.tensors import TENSORS
from recurra.kinds.verdicts import VERDICTS
from recurra.metrics.classification import ACCURACY
from recurra.series.usage import example_table, row_limits
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.classify_series import data
from recurra.tasks.classify_series.data import Example
from recurra.tasks.classify_series.recipe import SeriesClassifyRecipe


class ClassifySeriesTask(Task[SeriesClassifyRecipe, Example]):
    """Gives each time series a class."""

    recipe_class = SeriesClassifyRecipe
    input_kind = TENSORS
    result_kind = VERDICTS
    metrics = (ACCURACY,)

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    read_chunks = staticmethod(data.read_chunks)
    evaluate = staticmethod(data.evaluate)

    def tensor_inputs(self, recipe: SeriesClassifyRecipe) -> dict[str, str]:
        return {"values": "float64"}

    def usage(self, recipe: SeriesClassifyRecipe) -> Usage:
        summary = "Gives a time series a class, with the probability of each."
        if not (fitted := recipe.fitted):
            return Usage(summary)
        return Usage(
            summary,
            (*row_limits(recipe), f"A series may have {MAX_CLASSIFIED_ROWS:,} rows."),
            example_table(fitted.columns, fitted.mean, fitted.scale),
            columns=tuple(fitted.columns),
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.classify_series.pipeline import SeriesClassifier

        return SeriesClassifier

    def import_trainable(self) -> TrainableFactory[SeriesClassifyRecipe, Example]:
        from recurra.tasks.classify_series.training import SeriesClassifyTraining

        return SeriesClassifyTraining

    def fit_preprocessing(
        self, recipe: SeriesClassifyRecipe, train: Sequence[Example], dev: Sequence[Example]
    ) -> tuple[SeriesClassifyRecipe, Sequence[Example], Sequence[Example]]:
        from recurra.tasks.classify_series.training import fit_preprocessing

        return fit_preprocessing(recipe, train, dev)


TASK = ClassifySeriesTask()
