"""What a key's step costs with `Step`, for 1 and 1,000 keys a call, by server and client CPU."""

import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import cpu_seconds, recurra_server
from benchmarks.rounds import medians
from recurra.client import Client, StepInput

_ROOT = Path(__file__).parents[1]
# Each model's store, and the chunk of a step.
_MODELS = {
    "en-pos-live": (_ROOT / "models", "word "),
    "forecast": (_ROOT / "tests/formats/1", {"values": np.array([100.0, 1.0, 0.0])}),
}


def measure(client, pid, model, chunk, keys, seconds):
    """Step `keys` keys a call, one call at a time, each from the state that it last got."""

    def step(states):
        answers = client.step_many(model, [StepInput(chunk, state) for state in states])
        return [answer.checked().state for answer in answers]

    states, steps = step([None] * keys), 0
    server, own, started = cpu_seconds(pid), time.process_time(), time.perf_counter()
    while time.perf_counter() - started < seconds:
        states, steps = step(states), steps + keys
    server, own = cpu_seconds(pid) - server, time.process_time() - own
    return {
        "steps_per_server_cpu_s": steps / server,
        "server_cpu_us": 1e6 * server / steps,
        "client_cpu_us": 1e6 * own / steps,
        "state_bytes": len(states[0]),
    }


def run(options):
    """Tabulate a tagger that takes a word a step, and a tiny forecaster that takes a row."""
    rows = {}
    for model, (store, chunk) in _MODELS.items():
        with recurra_server(store) as (address, pid), Client(address) as client:
            side = partial(measure, client, pid, model, chunk, seconds=options.seconds / 3)
            sides = {f"{model}, {keys:,} a call": partial(side, keys) for keys in (1, 1000)}
            rows |= medians(options.rounds, sides)
    return {"Step": rows}
