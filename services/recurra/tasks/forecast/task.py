"""The declaration of the `forecast` task."""

from collections.abc import Sequence

from recurra.api.model_info import Usage
from recurra.kinds.tensors import TENSOR_RESULTS, TENSORS
from recurra.metrics.regression import MSE
from recurra.series.usage import example_table, row_limits
from recurra.tasks.base import PipelineFactory, Task, TrainableFactory
from recurra.tasks.forecast import data, scoring
from recurra.tasks.forecast.data import Series
from recurra.tasks.forecast.recipe import ForecastRecipe


class ForecastTask(Task[ForecastRecipe, Series]):
    """Forecasts or simulates time series."""

    recipe_class = ForecastRecipe
    input_kind = TENSORS
    result_kind = TENSOR_RESULTS
    metrics = (MSE,)
    can_plot = True

    read_examples = staticmethod(data.read_examples)
    read_inputs = staticmethod(data.read_inputs)
    read_chunks = staticmethod(data.read_chunks)
    evaluate = staticmethod(scoring.evaluate)
    hold_out = staticmethod(data.hold_out)
    plot = staticmethod(scoring.plot)

    def tensor_inputs(self, recipe: ForecastRecipe) -> dict[str, str]:
        return {"values": "float64", "history": "float64"}

    def usage(self, recipe: ForecastRecipe) -> Usage:
        if not (fitted := recipe.fitted):
            return super().usage(recipe)
        targets, limits = ", ".join(fitted.targets), row_limits(recipe)
        if recipe.simulate:
            summary = f"Simulates {targets} at each row, from {', '.join(fitted.inputs)}."
        else:
            rows = "row" if recipe.horizon == 1 else f"{recipe.horizon:,} rows"
            summary = f"Forecasts the next {rows} of {targets}."
        if recipe.lookback:
            limits += (f"It reads only the last {recipe.lookback:,} rows.",)
        return Usage(
            summary,
            limits,
            example_table(fitted.columns, fitted.mean, fitted.scale),
            columns=tuple(fitted.columns),
            targets=tuple(fitted.targets),
            coverage=recipe.coverage,
        )

    def import_pipeline(self) -> PipelineFactory:
        from recurra.tasks.forecast.pipeline import Forecasting

        return Forecasting

    def import_trainable(self) -> TrainableFactory[ForecastRecipe, Series]:
        from recurra.tasks.forecast.training import ForecastTraining

        return ForecastTraining

    def fit_preprocessing(
        self, recipe: ForecastRecipe, train: Sequence[Series], dev: Sequence[Series]
    ) -> tuple[ForecastRecipe, Sequence[Series], Sequence[Series]]:
        from recurra.tasks.forecast.training import fit_preprocessing

        return fit_preprocessing(recipe, train, dev)


TASK = ForecastTask()
