"""Choosing the device (CPU or GPU) and the number of threads, for serving and training."""

import ctypes
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import onnxruntime

from recurra.api.devices import parse_device
from recurra.core.errors import SetupError

CUDA_PROVIDER = "CUDAExecutionProvider"
_CGROUP = Path("/sys/fs/cgroup")
_DEVICE_NODE = Path("/dev/nvidiactl")
_NO_DEVICE, _STUB_LIBRARY = 100, 34  # from cuInit


@dataclass(frozen=True)
class Device:
    """Where a model's graphs run, and on how many CPU threads."""

    kind: Literal["cpu", "cuda"] = "cpu"
    threads: int = 1
    index: int = 0
    choices: int = 1  # how many GPUs the workers may spread over, from `index` on
    # Whether state stays in device buffers, through ONNX Runtime's I/O binding. CUDA needs that.
    # A CPU can do it too, more slowly, which is how that code is tested with no GPU.
    io_binding: bool = False
    reason: str = ""  # why `auto` chose it

    @property
    def name(self) -> str:
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"

    @property
    def should_announce(self) -> bool:
        """Whether to tell the user what `auto` chose, because a GPU may have been expected."""
        return CUDA_PROVIDER in onnxruntime.get_available_providers() or _DEVICE_NODE.exists()

    def for_worker(self, number: int) -> "Device":
        """Return the device of one worker process. Workers take the GPUs in rotation."""
        return replace(self, index=self.index + number % self.choices, choices=1)


def choose_device(wanted: str, threads: int = 1) -> Device:
    """Choose the device for ONNX Runtime. Small models are fastest on one thread."""
    lack = "this ONNX Runtime has no CUDA; for that, install the `gpu` extra in place of `cpu`"
    has_cuda = CUDA_PROVIDER in onnxruntime.get_available_providers()
    device = resolve_device(wanted, "" if has_cuda else lack)
    return replace(device, threads=min(threads, usable_cpus()))


def resolve_device(wanted: str, why_no_cuda: str) -> Device:
    """Resolve auto, cpu, cuda or cuda:N to one of this machine's devices, for serving or training.

    `why_no_cuda` is empty if the library that will run there was built with CUDA. Only `auto` may
    fall back to the CPU, and the result's `reason` then says why.
    """
    kind, index = parse_device(wanted)
    if kind == "cpu":
        return Device()
    if why_no_cuda or not (count := count_gpus()):
        reason = why_no_cuda or "CUDA finds no NVIDIA device on this machine"
        if kind == "cuda":
            raise SetupError(f"CUDA was asked for, but {reason}")
        return Device(reason=reason)
    if index is not None and index >= count:
        raise SetupError(f"there is no {wanted}: CUDA finds {count}, numbered from 0")
    choices, reason = (count if index is None else 1), f"CUDA finds {count} to choose from"
    return Device("cuda", index=index or 0, choices=choices, io_binding=True, reason=reason)


def count_gpus() -> int:
    """Count the GPUs visible to this process. A GPU with an unusable driver is an error."""
    advice = "mend the NVIDIA driver, or pass --device cpu"
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        if _DEVICE_NODE.exists():
            raise SetupError(f"there is a GPU but no CUDA driver ({error}); {advice}") from None
        return 0
    count = ctypes.c_int()
    code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if code and code != _NO_DEVICE and (code != _STUB_LIBRARY or _DEVICE_NODE.exists()):
        raise SetupError(f"the CUDA driver fails with error {code}; {advice}")
    return count.value


def usable_cpus(cgroup: Path = _CGROUP) -> int:
    """Count the CPUs within this process's affinity and cgroup quota.

    ONNX Runtime would count all of the host's.
    """
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # cgroup v2 keeps the quota and its period in one file, and v1 in two.
    files = [cgroup / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    numbers = [word for file in files if file.exists() for word in file.read_text().split()]
    if numbers and numbers[0].isdecimal():
        count = min(count or 1, int(numbers[0]) // int(numbers[1]))
    return max(1, count or 1)
