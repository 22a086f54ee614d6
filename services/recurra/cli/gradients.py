"""`recurra gradients`: print or plot a model's gradient flow through time."""

from typing import Annotated

import typer

from recurra.cli import options
from recurra.io.files import UTF_8


def command(
    name: options.Name,
    file: Annotated[str, typer.Argument(metavar="FILE", help="Laid out like the training file.")],
    plot: Annotated[
        str | None, typer.Option(metavar="FILE", help="Draw it, as PNG or SVG.")
    ] = None,
    encoding: options.Encoding = UTF_8,
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
) -> None:
    """Show how a model's gradient fades or grows with distance in time."""
    from recurra.io.plots import panels
    from recurra.kinds.objects import json_line
    from recurra.store.store import Store
    from recurra.training.gradient_flow import gradient_norms

    curves = gradient_norms(Store(store), name, file, encoding)
    if plot:
        with panels(plot) as (axes,):
            for stack, norms in curves.items():
                axes.semilogy(norms, label=stack)
            axes.set(title=name, xlabel="steps back in time", ylabel="gradient norm")
            axes.legend()
    if as_json:
        print(json_line(curves))
        return
    for stack, norms in curves.items():
        steps = [at for at in (0, *(2**power for power in range(20))) if at < len(norms)]
        print(f"{stack}: " + ", ".join(f"{at} back {norms[at]:.2g}" for at in steps))
