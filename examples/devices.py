"""Keeps many devices' states in Valkey or Redis, and steps a forecaster for each of their readings.

    pip install valkey
    python examples/devices.py MODEL --valkey valkey://127.0.0.1:6379 --server 127.0.0.1:50051

`handle` is what a web worker or a queue's consumer would run. It holds nothing between calls, so
any worker can take any reading, and ask any replica. The readings here are simulated.
"""

import argparse
import time
from itertools import cycle

import numpy as np
import valkey

from recurra.client import Client, StepInput, errors

BATCH = 1000
KEEP_S = 30 * 24 * 3600  # a device that is silent for longer begins again


def handle(client, states, model, readings):
    """Step each device with its reading, store its next state, and return each one's answer.

    `readings` maps a device to a row. Only one worker may handle a device at a time, as a queue
    that is partitioned by device ensures.
    """
    keys = [f"recurra:{model}:{device}" for device in readings]
    chunks = [{"values": row} for row in readings.values()]
    answers = client.step_many(model, map(StepInput, chunks, states.mget(keys)))

    # A state whose version has been removed cannot go on, so its device begins again.
    if gone := [n for n, one in enumerate(answers) if isinstance(one.error, errors.VersionGone)]:
        print(f"{len(gone):,} devices begin again, because their version is gone")
        fresh = client.step_many(model, [StepInput(chunks[n]) for n in gone])
        for n, answer in zip(gone, fresh, strict=True):
            answers[n] = answer

    with states.pipeline(transaction=False) as writes:
        for key, answer in zip(keys, answers, strict=True):
            if not answer.error:
                writes.set(key, answer.state, ex=KEEP_S)
        writes.execute()
    return dict(zip(readings, answers, strict=True))


def reading(device, period, columns):
    """Simulate what a device measures in one period."""
    return np.sin(device + period / 3 + np.arange(columns))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a forecaster")
    parser.add_argument("--server", nargs="+", default=["127.0.0.1:50051"], help="the replicas")
    parser.add_argument("--valkey", default="valkey://127.0.0.1:6379", help="a URL")
    parser.add_argument("--devices", type=int, default=10_000)
    parser.add_argument("--periods", type=int, nargs="+", default=[0, 1, 2], help="to simulate")
    options = parser.parse_args()

    states, replicas = valkey.from_url(options.valkey), cycle(map(Client, options.server))
    columns = len(next(replicas).model(options.model).labels)
    for period in options.periods:
        started, answers = time.perf_counter(), {}
        for first in range(0, options.devices, BATCH):
            devices = range(first, min(first + BATCH, options.devices))
            readings = {device: reading(device, period, columns) for device in devices}
            answers |= handle(next(replicas), states, options.model, readings)
        failures = sum(answer.error is not None for answer in answers.values())
        print(
            f"period {period}: {len(answers):,} devices in {time.perf_counter() - started:.1f} s, "
            f"{failures} failed; the first one's forecast is "
            f"{answers[0].result.arrays()['forecast'].tolist()}"
        )


if __name__ == "__main__":
    main()
