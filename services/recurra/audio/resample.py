"""Resampling audio a *hop* of 10 ms at a time.

An output hop is a pure function of its input samples and half a hop on each side, so chunking
cannot change it and there is no state to save. A hop is a whole number of samples. At a rate that
100 does not divide, the audio is thus taken slightly fast or slow: by 0.2% at 22,050 Hz.
"""

import threading
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from onnx import TensorProto, helper

from recurra.runtime.device import Device
from recurra.runtime.session import Graph

HOPS_PER_S = 100
Samples = NDArray[np.float32]

_MAX_CACHED_BYTES = 32 * 2**20  # which holds every standard rate's filters for a 16 kHz model
_cached: dict[tuple[int, int], Samples] = {}  # by hop and new hop, least recently used first
_cache_lock = threading.Lock()


def hop_of(rate: int) -> int:
    """Return the number of samples in a hop at this sample rate."""
    return round(rate / HOPS_PER_S)


def margin(hop: int, new_hop: int) -> int:
    """Return how many samples of context a hop needs on each side to be resampled."""
    return 0 if hop == new_hop else hop // 2


def resample_hops(samples: Samples, starts: NDArray[np.int64], hop: int, new_hop: int) -> Samples:
    """Resample two or more hops, whose left margins begin at `starts`, to [hops, new_hop]."""
    windows = sliding_window_view(samples, hop + 2 * margin(hop, new_hop))[starts]
    (hops,) = _matmul_graph().run(["y"], {"x": windows, "filters": _filters(hop, new_hop)})
    return np.asarray(hops)


def resample(samples: Samples, hop: int, new_hop: int) -> Samples:
    """Resample a whole recording, padded with silence to a whole number of hops."""
    if hop == new_hop:
        return samples
    count, side = max(2, -(-len(samples) // hop)), margin(hop, new_hop)
    padded = np.pad(samples, (side, count * hop - len(samples) + side))
    return resample_hops(padded, np.arange(count) * hop, hop, new_hop).ravel()


def taps_to_build(hop: int, new_hop: int) -> int:
    """Return how many filter taps this pair of rates needs computed: 0 if they are cached."""
    return 0 if hop == new_hop or (hop, new_hop) in _cached else 2 * hop * new_hop


def _filters(hop: int, new_hop: int) -> Samples:
    """Return the filters for a pair of rates, from an LRU cache that is bounded in bytes."""
    with _cache_lock:
        filters = _cached.pop((hop, new_hop), None)
        if filters is None:
            filters = _build_filters(hop, new_hop)
            size = filters.nbytes + sum(one.nbytes for one in _cached.values())
            while _cached and size > _MAX_CACHED_BYTES:
                size -= _cached.pop(next(iter(_cached))).nbytes
        _cached[hop, new_hop] = filters
        return filters


def _build_filters(hop: int, new_hop: int) -> Samples:
    """Compute a Blackman-windowed sinc around each new sample, as [window, new_hop]."""
    side, cutoff = margin(hop, new_hop), min(1, new_hop / hop)
    centres = side + np.arange(new_hop, dtype=np.float32) * (hop / new_hop)
    offsets = np.arange(hop + 2 * side, dtype=np.float32)[:, None] - centres
    cosine = np.cos(np.pi * np.clip(offsets / side, -1, 1))
    window = (cosine + 1) * (0.34 + 0.16 * cosine)
    return np.asarray(cutoff * np.sinc(cutoff * offsets) * window, np.float32)


@cache
def _matmul_graph() -> Graph:
    """Return a graph of one matrix product.

    ONNX Runtime rounds a row alike in any batch of two or more, and NumPy does not.
    """
    x, filters, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None])
        for name in ("x", "filters", "y")
    )
    node = helper.make_node("MatMul", ["x", "filters"], ["y"])
    graph = helper.make_graph([node], "resample", [x, filters], [y])
    opsets = [helper.make_opsetid("", 18)]
    return Graph(helper.make_model_gen_version(graph, opset_imports=opsets), Device())
