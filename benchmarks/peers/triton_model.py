"""A step graph for Triton's Python backend.

It runs Recurra's own optimised int8 graph, ragged batching and state arena, so the comparison is
between the servers alone. It takes word ids and returns label ids, or for a
forecaster takes scaled rows and returns its answers.
"""

from pathlib import Path

import numpy as np
import onnx
import triton_python_backend_utils as triton

from recurra.engine.runners.step import StepRunner
from recurra.runtime.arena import Arena
from recurra.runtime.device import Device
from recurra.runtime.session import Graph


class TritonPythonModel:
    def initialize(self, _):
        graph = Graph(onnx.load(Path(__file__).with_name("tuned.onnx")), Device())
        self.width = graph.input_shapes["x"][2]
        self.runner = StepRunner(graph, ["label" if self.width == 1 else "y"])
        self.arena = Arena(8192, self.runner.state_size)
        self.rows = {}

    def execute(self, requests):
        rows, chunks, ended = [], [], []
        for request in requests:
            sequence, flags = request.correlation_id(), request.flags()
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.rows[sequence] = self.arena.allocate()
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                ended.append(sequence)
            rows.append(self.rows[sequence])
            chunks.append(request.inputs()[0].as_numpy())
        lengths = [chunk.size // self.width for chunk in chunks]
        ids = np.concatenate(chunks, 1).reshape(-1, self.width)
        (labels,), state = self.runner.run(ids, lengths, self.arena.gather(rows))
        self.arena.commit(rows, state)
        for sequence in ended:
            self.arena.release(self.rows.pop(sequence))
        responses, at = [], 0
        for length in lengths:
            tensor = triton.Tensor("labels", labels[None, at : at + length])
            responses.append(triton.InferenceResponse([tensor]))
            at += length
        return responses
