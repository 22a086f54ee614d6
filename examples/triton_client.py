"""A plain tritonclient program. It prints the same numbers against Triton and against Recurra.

python examples/triton_client.py HOST:PORT MODEL

The model takes `ids`, int32 [1, length], and gives `logits`.
"""

import json
import queue
import sys

import numpy as np
import tritonclient.grpc as triton

SEQUENCES, STEPS = 4, 6

address, model = sys.argv[1:]
answers, rng = queue.Queue(), np.random.default_rng(0)
with triton.InferenceServerClient(address) as client:
    client.start_stream(lambda result, error: answers.put(error or result))
    for step in range(STEPS):
        for sequence in range(1, SEQUENCES + 1):
            ids = rng.integers(9, size=(1, rng.integers(1, 5)), dtype=np.int32)
            client.async_stream_infer(
                model,
                [triton.InferInput("ids", ids.shape, "INT32").set_data_from_numpy(ids)],
                request_id=f"{sequence}-{step}",
                sequence_id=sequence,
                sequence_start=step == 0,
                sequence_end=step == STEPS - 1,
            )
    results = [answers.get(timeout=60) for _ in range(SEQUENCES * STEPS)]
for result in results:
    if isinstance(result, Exception):
        raise result
print(json.dumps({one.get_response().id: one.as_numpy("logits").tolist() for one in results}))
