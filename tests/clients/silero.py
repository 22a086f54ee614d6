"""Silero VAD, from its makers' package."""

from contextlib import ExitStack

import soundfile

from benchmarks import silero_streams
from benchmarks.peers import silero_wrapper
from fixtures.environment import ROOT
from fixtures.processes import Server, free_address, recurra
from recurra.catalog.local import Local


async def test_500_streams_match_its_own_wrapper_across_a_killed_server(tmp_path):
    recurra(
        "import", silero_wrapper.MODEL, "--name", "vad", *silero_wrapper.FLAGS, "--models", tmp_path
    )
    assert Local(tmp_path).model("vad").recipe["batched"]
    samples, rate = soundfile.read(ROOT / "examples/spoken.flac", dtype="float32")
    assert rate == silero_wrapper.RATE
    with ExitStack() as stack:
        first = stack.enter_context(Server(tmp_path, listen=(address := free_address())))

        def replace():
            first.process.kill()
            first.process.wait()
            stack.enter_context(Server(tmp_path, listen=address))

        audio = silero_streams.cut(samples, 500, 36)
        assert await silero_streams.largest_gap(address, audio, replace) < 1e-4
