"""`recurra eval`: score a model on a labelled file."""

from functools import partial
from typing import Annotated

import typer

from recurra.api.decoding import Decoding
from recurra.cli import options
from recurra.core.errors import BadInput, RecurraError
from recurra.io.files import UTF_8


def command(
    name: options.Name,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Laid out like the training file.")],
    overrides: options.Overrides = None,
    as_json: options.Json = False,
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw a forecaster's answers, as PNG or SVG.")
    ] = None,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
    device: options.Device = "auto",
    float_only: options.Float = False,
    beam: options.Beam = 0,
    phrases: options.Phrases = None,
    phrase_file: options.PhraseFile = None,
    boost: options.Boost = 0.0,
    vocabulary: options.Vocabulary = None,
    encoding: options.Encoding = UTF_8,
) -> None:
    """Score a model on a labelled file, exactly as it is served."""
    from recurra import tasks
    from recurra.kinds.objects import json_line
    from recurra.recipes.base import check_recipe

    decoding = options.with_phrases(Decoding(beam, boost=boost), phrases, phrase_file, vocabulary)
    with options.predictor(store, server, device, float_only) as predictor:
        info = predictor.model(name)
        task = tasks.get(info.task)
        recipe = check_recipe(
            task.recipe_class, {**info.recipe, "encoding": encoding}, overrides or ()
        )
        examples = task.read_examples(file, recipe)
        predict = partial(predictor.predict_many, info.reference, decoding=decoding)
        if plot and not task.can_plot:
            raise BadInput(
                f"--plot is for forecasters, and {info.reference} is a {info.task} model"
            )
        try:
            scores = task.evaluate(examples, predict)
        except RecurraError as error:
            if error.index is None:
                raise
            raise type(error)(f"{file}: {error}") from None
        if plot:
            task.plot(examples, predict, plot)
    report = {**scores, "model": info.reference, "precision": info.precision}
    if as_json:
        print(json_line(report))
        return
    for key, value in report.items():
        if isinstance(value, float):
            value = format(value, ".2f" if abs(value) >= 10 else ".4g")
        print(f"{key}: {value}")
