"""`recurra models`."""

from dataclasses import asdict

from recurra.cli import options


def command(
    as_json: options.Json = False,
    store: options.Models = options.DEFAULT_STORE,
    server: options.Server = None,
) -> None:
    """List the models of the store or of a server, with their dev scores."""
    from recurra.cli.output import json_line

    if server is None:
        from recurra.store.folder import Store
        from recurra.store.listing import list_models

        models = list_models(Store(store))
    else:
        from recurra.client import Client

        with Client(server) as client:
            models = client.models()
    width = max((len(info.reference) for info in models), default=0)
    for info in models:
        if as_json:
            print(json_line(asdict(info)))
        elif info.problem:
            print(f"{info.name:{width}}  not served: {info.problem}")
        else:
            scores = ", ".join(
                f"{key} {round(value, 2):.10g}" for key, value in sorted(info.scores.items())
            )
            print(
                f"{info.reference:{width}}  {info.task}  dev: {scores}  {info.precision}".rstrip()
            )
