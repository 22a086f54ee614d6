"""Kaldi's log-mel filterbank features, as an ONNX graph over the frames that `Framing` cuts.

The settings are those that sherpa-onnx assumes: 25 ms every 10 ms, the mean removed, pre-emphasis,
a Povey window, no dither, `snip_edges=false`, and bands from 20 Hz to 400 Hz below Nyquist.

Kaldi centres a frame on its hop, and one of ours ends with its hop. So Kaldi's frame n is the
middle 25 ms of our frame n + 1, and our frame 0 is not used.
"""

from itertools import count

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

from recurra.audio.codec import FRAME_HOPS
from recurra.audio.resample import HOPS_PER_S, Samples
from recurra.runtime.builder import Builder
from recurra.runtime.device import Device
from recurra.runtime.session import Graph

SAMPLE_RATE = 16_000
HOP = SAMPLE_RATE // HOPS_PER_S
UNUSED_FRAMES = 1  # at the start of a stream

_WINDOW, _FFT_SIZE = 400, 512
_PRE_EMPHASIS, _POVEY_POWER = 0.97, 0.85
_LOWEST_HZ, _HIGHEST_HZ = 20, SAMPLE_RATE / 2 - 400


def fbank_graph(mels: int) -> Graph:
    """Build the graph from `frames` [frames, FRAME_HOPS * HOP] to `features` [frames, mels].

    Like resampling, it runs on the CPU whatever the model's device.
    """
    filters = _mel_filters(mels)
    bins = np.flatnonzero(filters.any(1))
    b, edge = (
        Builder((f"fbank_{n}" for n in count()), int8=False),
        (FRAME_HOPS * HOP - _WINDOW) // 2,
    )
    frames = b.op("Slice", "frames", *(b.constant([one]) for one in (edge, edge + _WINDOW, 1)))
    real, imaginary = (b.op("MatMul", frames, b.constant(part)) for part in _fourier(bins))
    power = b.op("Add", b.op("Mul", real, real), b.op("Mul", imaginary, imaginary))
    bands = b.op("MatMul", power, b.constant(filters[bins].astype(np.float32)))
    b.rename(b.op("Log", b.op("Max", bands, b.constant(np.finfo(np.float32).eps))), "features")
    given = helper.make_tensor_value_info("frames", TensorProto.FLOAT, [None, FRAME_HOPS * HOP])
    made = helper.make_tensor_value_info("features", TensorProto.FLOAT, [None, mels])
    graph = helper.make_graph(b.nodes, "fbank", [given], [made], b.constants)
    opsets = [helper.make_opsetid("", 18)]
    return Graph(helper.make_model_gen_version(graph, opset_imports=opsets), Device())


def mirror_start(frames: Samples) -> None:
    """Replace the silence before a stream with a mirror image of its start, as Kaldi does.

    `frames` begins with the stream's frame 0, and is changed in place.
    """
    first = frames[UNUSED_FRAMES]
    first[:HOP] = first[HOP : 2 * HOP][::-1]


def _fourier(bins: NDArray[np.int64]) -> tuple[Samples, Samples]:
    """Return the matrices that give the real and imaginary parts of `bins`: [window, bins].

    Removing the mean, pre-emphasis and the window are all linear, so they are folded in.
    """
    time = np.arange(_WINDOW)
    window = (0.5 - 0.5 * np.cos(2 * np.pi * time / (_WINDOW - 1))) ** _POVEY_POWER
    waves = window[:, None] * np.exp(-2j * np.pi * time[:, None] * bins / _FFT_SIZE)
    waves[:-1] -= _PRE_EMPHASIS * waves[1:]  # the window is 0 at the first sample
    waves -= waves.mean(0)
    return waves.real.astype(np.float32), waves.imag.astype(np.float32)


def _mel_filters(mels: int) -> NDArray[np.float64]:
    """Return triangular filters that are evenly spaced in mels: [bins, mels]."""
    hertz = np.arange(_FFT_SIZE // 2) * (SAMPLE_RATE / _FFT_SIZE)
    low, high = np.log1p(_LOWEST_HZ / 700), np.log1p(_HIGHEST_HZ / 700)
    positions = (np.log1p(hertz / 700) - low) * ((mels + 1) / (high - low))
    return np.asarray(np.maximum(0, 1 - np.abs(positions[:, None] - np.arange(1, mels + 1))))
