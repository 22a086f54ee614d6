"""An imported 22M Zipformer2 against sherpa-onnx, each on one core.

The weights are random, and tuned to emit a token on about one frame in five. Every side gets the
same audio in chunks of the model's own length, and computes features, searches, looks for
endpoints and gives interim text. The search is greedy unless a row says otherwise.

Random weights leave many tokens nearly tied, so anyone's int8 changes far more of them than import
allows by default. The model is therefore imported with that limit lifted.
"""

import asyncio
import math
import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks.data.varied_speech import pcm, varied_speech
from benchmarks.imported import import_file
from benchmarks.in_process import EngineStreams, cpu_seconds_of, load_model
from benchmarks.peers import sherpa
from benchmarks.processes import cpu_seconds, recurra_server
from benchmarks.rounds import medians, run_async
from benchmarks.speech import LiveAudio, real_time
from recurra.api.config import StreamConfig
from recurra.client import AsyncClient, AudioFormat, Decoding

NAME, CHUNK_S, COST = "zipformer2", 0.32, "cpu ms a second of audio"
FORMAT, GREEDY = AudioFormat(sherpa.RATE), Decoding(beam=1)
_WARM_CHUNKS = 2  # a stream's first window ends in its second chunk
_SHERPA_BATCHES = (4, 8, 16, 32, 64, 128)
_THROUGH_GRPC = "Recurra, gRPC"


class Workload:
    """The audio of `count` streams, as a list over time of each stream's chunk."""

    def __init__(self, count, seconds):
        """Hold enough chunks that the fastest side takes roughly `seconds`."""
        self.count = count
        timed = max(3, math.ceil(80 * seconds / count**0.7))
        waves = varied_speech(count, (_WARM_CHUNKS + timed) * CHUNK_S)
        self.floats = waves.reshape(count, _WARM_CHUNKS + timed, -1).swapaxes(0, 1)
        self.pcm = [[pcm(chunk) for chunk in chunks] for chunks in self.floats]

    def cost(self, cpu_s, timed):
        return {COST: 1000 * cpu_s / (self.count * timed * CHUNK_S)}

    def time_in_process(self, advance, chunks):
        for warming in chunks[:_WARM_CHUNKS]:
            advance(warming)
        timed = chunks[_WARM_CHUNKS:]
        return self.cost(cpu_seconds_of(lambda: [advance(each) for each in timed]), len(timed))


def time_sherpa(model, batch, work, chunk_count=None):
    """Time sherpa-onnx in this process, decoding `batch` streams at once."""
    streams = [model.create_stream() for _ in range(work.count)]

    def advance(chunks):
        for stream, chunk in zip(streams, chunks, strict=True):
            stream.accept_waveform(sherpa.RATE, chunk)
        sherpa.decode_ready(model, streams, batch)
        for stream in streams:
            model.get_result(stream)
            if model.is_endpoint(stream):
                model.reset(stream)

    return work.time_in_process(advance, work.floats[:chunk_count])


def best_batch(model, work):
    """Return the batch size at which sherpa-onnx is cheapest, by a short trial of each."""
    sizes = [size for size in _SHERPA_BATCHES if size < work.count] + [work.count]
    trial = _WARM_CHUNKS + (1 if work.count >= 64 else 3)
    return min(sizes, key=lambda size: time_sherpa(model, size, work, trial)[COST])


def time_engine(model, decoding, work):
    with EngineStreams(model, work.count, StreamConfig(False, decoding, FORMAT)) as streams:
        return work.time_in_process(streams.advance, work.pcm)


async def time_server(address, pid, work):
    """Time a server by its own CPU use. Each stream sends a chunk once its last is answered."""

    async def send(stream, number, part):
        for chunks in part:
            await stream.send(chunks[number])
            while stream.pending:
                await stream.receive()

    async with AsyncClient(address) as client:
        opening = (client.open(NAME, audio=FORMAT, decoding=GREEDY) for _ in range(work.count))
        streams, readings = await asyncio.gather(*opening), []
        for part in (work.pcm[:_WARM_CHUNKS], work.pcm[_WARM_CHUNKS:]):
            await asyncio.gather(*(send(one, n, part) for n, one in enumerate(streams)))
            readings.append(cpu_seconds(pid))
        for stream in streams:
            await stream.cancel()
    return work.cost(readings[1] - readings[0], len(part))


def capacity(server, cost_ms, seconds):
    """Find how many live streams a core holds with 99% of replies within a chunk's time.

    The search starts a little under what `cost_ms` a second of audio allows, and moves by a tenth.
    A backlog that grows too slowly to show within `seconds` goes unseen.
    """
    speech = varied_speech(1, 100 * CHUNK_S)[0].reshape(100, -1)
    audio = LiveAudio(NAME, FORMAT, list(map(pcm, speech)), GREEDY)
    count, rows, outcomes = round(0.85 * 1000 / cost_ms), {}, set()
    while count and len(outcomes) < 2:
        figures = run_async(real_time(*server, audio, count, seconds))
        outcomes.add(held := figures["p99 ms"] <= 1000 * CHUNK_S)
        rows[f"{count} streams: {'held' if held else 'late'}"] = figures
        count += (1 if held else -1) * math.ceil(count / 10)
    return rows


def run(options):
    """Tabulate CPU a second of audio by number of streams, and the capacity of a core."""
    folder, tables = options.sherpa / "zipformer2-22m", {}
    theirs = {
        precision: sherpa.recogniser(folder, precision == "int8", enable_endpoint_detection=True)
        for precision in ("float", "int8")
    }
    with tempfile.TemporaryDirectory() as store, ExitStack() as stack:
        import_file(folder, NAME, store, "--int8-max-error", "1")
        server = stack.enter_context(recurra_server(store))
        served, in_float = load_model(store, NAME), load_model(store, NAME, int8=False)
        for count in options.streams:
            work, sides = Workload(count, options.seconds), {}
            for precision, model in theirs.items():
                batch = best_batch(model, work) if count > 1 else 1
                title = f"sherpa-onnx, {precision}, batches of {batch}"
                sides[title] = partial(time_sherpa, model, batch, work)
            peers = list(sides)
            sides |= {
                "Recurra, float": partial(time_engine, in_float, GREEDY, work),
                f"Recurra, {served.info.precision}": partial(time_engine, served, GREEDY, work),
                f"Recurra, {served.info.precision}, beam of 4": partial(
                    time_engine, served, Decoding(beam=4), work
                ),
                _THROUGH_GRPC: lambda work=work: run_async(time_server(*server, work)),
            }
            rows = medians(options.rounds, sides)
            best = min(rows[peer][COST] for peer in peers)
            tables[f"22M Zipformer2, {count} at once"] = {
                side: row | {"times sherpa-onnx's best speed": best / row[COST]}
                for side, row in rows.items()
            }
        if options.live_seconds:
            cost_ms = rows[_THROUGH_GRPC][COST]
            tables["22M Zipformer2, live"] = capacity(server, cost_ms, options.live_seconds)
    return tables
