"""Choosing between CUDA and the CPU, with a stand-in for NVIDIA's driver."""

import ctypes
import dataclasses

import onnxruntime
import pytest

from fixtures.environment import ON_CUDA, bound_device
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS
from recurra.core.errors import BadInput, SetupError
from recurra.runtime import device
from recurra.runtime.device import choose_device


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """Sets what the NVIDIA driver would say: its error code and count, or None if it is missing."""

    def install(answer, node):
        class Driver:
            def __init__(self, _):
                if answer is None:
                    raise OSError("libcuda.so.1: no such file")

            def cuInit(self, _):
                return answer[0]

            def cuDeviceGetCount(self, count):
                count._obj.value = answer[1]
                return 0

        monkeypatch.setattr(ctypes, "CDLL", Driver)
        monkeypatch.setattr(device, "_DEVICE_NODE", tmp_path if node else tmp_path / "none")

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [device.CUDA_PROVIDER])
    return install


def test_choosing_a_device(driver):
    driver((0, 3), node=True)
    assert [choose_device("auto").for_worker(n).name for n in range(4)] == [
        "cuda:0",
        "cuda:1",
        "cuda:2",
        "cuda:0",
    ]
    assert {choose_device("cuda:2").for_worker(n).name for n in range(4)} == {"cuda:2"}
    with pytest.raises(SetupError, match="no cuda:3"):
        choose_device("cuda:3")
    with pytest.raises(BadInput, match="cuda:N"):
        choose_device("gpu")
    for answer, node in (None, False), ((100, 0), True):
        driver(answer, node)
        assert (choose_device("auto").name, "no NVIDIA device" in choose_device("auto").reason) == (
            "cpu",
            True,
        )
        with pytest.raises(SetupError, match="CUDA was asked for"):
            choose_device("cuda")
    for answer in None, (804, 0):
        driver(answer, node=True)
        with pytest.raises(SetupError, match="--device cpu"):
            choose_device("auto")
        assert choose_device("cpu").name == "cpu"


@pytest.mark.skipif(ON_CUDA, reason="it needs a CUDA that cannot start")
def test_a_cuda_that_cannot_start_is_an_error_and_never_the_cpu(store):
    with pytest.warns(UserWarning), pytest.raises(SetupError, match="cuda:0 cannot be used"):
        Catalog(store, dataclasses.replace(bound_device(), kind="cuda"), LIMITS)


def test_a_library_built_without_cuda_is_the_reason_given_for_the_cpu(driver):
    driver((0, 2), node=True)
    assert device.resolve_device("cuda:1", "").name == "cuda:1"
    assert device.resolve_device("auto", "no CUDA here") == device.Device(reason="no CUDA here")
    with pytest.raises(SetupError, match="CUDA was asked for, but no CUDA here"):
        device.resolve_device("cuda", "no CUDA here")
