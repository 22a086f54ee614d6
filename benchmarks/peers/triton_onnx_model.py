"""A plain ONNX file under Triton's Python backend. Chunks of equal length share a run."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton

_ROWS = 8192


class TritonPythonModel:
    def initialize(self, _):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.onnx"), options)
        layers, _, hidden = self.session.get_inputs()[1].shape
        self.h, self.c = np.zeros((2, layers, _ROWS, hidden), np.float32)
        self.rows, self.free = {}, list(range(_ROWS))

    def execute(self, requests):
        groups, ended, responses = defaultdict(list), [], [None] * len(requests)
        for place, request in enumerate(requests):
            sequence, flags = request.correlation_id(), request.flags()
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                row = self.rows[sequence] = self.free.pop()
                self.h[:, row] = self.c[:, row] = 0
            if flags & triton.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END:
                ended.append(sequence)
            ids = request.inputs()[0].as_numpy()
            groups[ids.size].append((place, self.rows[sequence], ids))
        for group in groups.values():
            places, rows, chunks = map(list, zip(*group, strict=True))
            feed = {
                "ids": np.concatenate(chunks),
                "h": self.h.take(rows, 1),
                "c": self.c.take(rows, 1),
            }
            logits, self.h[:, rows], self.c[:, rows] = self.session.run(None, feed)
            for place, own in zip(places, logits[:, None], strict=True):
                responses[place] = triton.InferenceResponse([triton.Tensor("logits", own)])
        self.free += map(self.rows.pop, ended)
        return responses
