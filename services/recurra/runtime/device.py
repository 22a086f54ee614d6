"""Where graphs run, and on how many threads."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnxruntime

from recurra.core.errors import SetupError

CUDA_PROVIDER = "CUDAExecutionProvider"
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"] = "cpu"
    threads: int = 1


def choose_device(wanted: str, threads: int = 1) -> Device:
    """`wanted` is auto, cpu or cuda. Small models are fastest on one thread."""
    built = CUDA_PROVIDER in onnxruntime.get_available_providers()
    if wanted == "cuda" and not built:
        raise SetupError("this ONNX Runtime has no CUDA; install the `gpu` extra in place of `cpu`")
    present = any(Path(node).exists() for node in ("/dev/nvidiactl", "/dev/dxg"))
    if wanted == "cuda" and not present:
        raise SetupError("CUDA was asked for, but this machine has no NVIDIA device")
    cuda = wanted != "cpu" and built and present
    return Device("cuda" if cuda else "cpu", min(threads, usable_cpus()))


def usable_cpus(cgroup: Path = _CGROUP) -> int:
    """The CPUs that this process may use. ONNX Runtime would count the host's."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # cgroup v2 keeps the quota and its period in one file, and v1 in two.
    files = [cgroup / name for name in ("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")]
    numbers = [word for file in files if file.exists() for word in file.read_text().split()]
    if numbers and numbers[0].isdecimal():
        count = min(count or 1, int(numbers[0]) // int(numbers[1]))
    return max(1, count or 1)
