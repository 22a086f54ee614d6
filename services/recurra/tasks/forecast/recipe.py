"""The forecaster's settings. `docs/forecasting.md` explains each."""

from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from recurra.recipes.base import Cell
from recurra.series.tables import SeriesRecipe, names_in

MOST_SENSITIVITIES = 65_536


class Fitted(BaseModel):
    """The columns, scaling and baseline that are fitted on the training part."""

    targets: list[str]
    inputs: list[str]
    mean: list[float]  # of each target, and then of each input
    scale: list[float]
    linear: list[list[float]] = []  # the baseline's coefficients for each target

    @property
    def columns(self) -> list[str]:
        """The targets and then the inputs, in the order of a row."""
        return self.targets + self.inputs


class ForecastRecipe(SeriesRecipe):
    """The settings of a forecaster, or of a simulator if `simulate` is set."""

    target_columns: str = ""
    input_columns: str = ""
    split: str = ""
    fitted: Fitted | None = None

    horizon: int = Field(1, ge=1, le=4096)
    coverage: float = Field(0.9, gt=0, lt=1)
    simulate: bool = False
    warm_rows: int = Field(50, ge=0)

    cell: Literal[Cell, "linear", "narx"] = "gru"
    layers: int = Field(1, ge=1, le=16)
    hidden: int = Field(32, ge=1, le=4096)
    feedback: bool = False
    taps: int = Field(8, ge=2, le=1024)
    input_taps: int = Field(8, ge=1, le=1024)
    lookback: int = Field(0, ge=0, le=8192)
    segment: int = Field(1, ge=1)

    method: Literal["truncated", "full", "rtrl"] = "truncated"
    stretch_rows: int = Field(256, ge=0)
    bptt: int = Field(64, ge=1)
    batch_size: int = Field(32, ge=1)
    loss: Literal["mse", "l1"] = "mse"
    dropout: float = Field(0.0, ge=0, lt=1)
    weight_decay: float = Field(0.01, ge=0)
    int8: bool = False
    int8_max_loss: float = Field(0.001, ge=0)

    adapt: bool = False
    adapt_rate: float = Field(0.05, gt=0, le=100)

    @property
    def parts(self) -> list[float]:
        """The sizes of the train, dev and test parts that `split` gives."""
        return list(map(float, names_in(self.split)))

    @property
    def feeds_back(self) -> bool:
        """Whether the network's last estimate is one of its inputs."""
        return self.feedback or self.cell in ("linear", "narx")

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        """Refuse combinations of settings that no network implements."""
        try:
            valid = len(self.parts) in (0, 2, 3) and all(0 < part < 1e18 for part in self.parts)
        except ValueError:
            valid = False
        if not valid:
            raise ValueError(
                "split is train,dev or train,dev,test, as fractions or as counts of rows"
            )
        if self.simulate and (self.horizon > 1 or self.lookback):
            raise ValueError("simulate takes no horizon or lookback")
        has_extras = self.input_columns or self.feeds_back
        if self.lookback and (self.lookback % self.segment or has_extras):
            raise ValueError(
                "lookback is a multiple of segment, and takes no input_columns, feedback, linear "
                "or narx"
            )
        simple = self.cell in ("rnn", "logistic", "relu") and self.layers == 1
        if (self.adapt or self.method == "rtrl") and (not simple or self.lookback or self.feedback):
            raise ValueError(
                "adapt and method=rtrl need one layer of cell rnn, logistic or relu, and no "
                "lookback or feedback"
            )
        if self.adapt and (self.horizon > 1 or self.simulate):
            raise ValueError("adapt is for forecasts with a horizon of 1")
        return self
