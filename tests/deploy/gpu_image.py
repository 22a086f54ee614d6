"""The inference image for a GPU, in an engine that has none to give it."""

import docker
import pytest

from fixtures.deployment import Stack


@pytest.mark.timeout(1800)
def test_it_builds_holds_cuda_and_says_what_it_lacks():
    stack = Stack()
    stack.run(
        "docker",
        "compose",
        "-f",
        "deploy/compose.yaml",
        "-f",
        "deploy/compose.gpu.yaml",
        "build",
        "starters",
    )

    def run(*command, **options):
        return stack.docker.containers.run(
            "recurra-inference-gpu",
            list(command),
            remove=True,
            stderr=True,
            network_disabled=True,
            **options,
        ).decode()

    speak = ["predict", "en-speech", "/dev/null", "--models", "/opt/recurra/starters"]
    assert "running on cpu: CUDA finds no NVIDIA device" in run(*speak)
    with pytest.raises(docker.errors.ContainerError, match="CUDA was asked for"):
        run(*speak, "--device", "cuda")
    # Once they are preloaded, the provider lacks no library but the driver's.
    probe = (
        "import ctypes, pathlib, re, subprocess, recurra.runtime, onnxruntime as o; o.preload_dlls();"
        "provider = pathlib.Path(o.__file__).with_name('capi') / 'libonnxruntime_providers_cuda.so';"
        "needed = re.findall(r'(\\S+) => not found', subprocess.getoutput(f'ldd {provider}'));"
        "[ctypes.CDLL(name) for name in needed if not re.match('libcuda.so|libonnx', name)]; print(len(needed))"
    )
    assert int(run("-c", probe, entrypoint="python")) > 1
