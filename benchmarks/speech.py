"""The `en-speech` starter, streamed through a server: its errors, and its cost."""

import asyncio
import gzip
import re
import time
from collections import deque
from functools import partial
from typing import NamedTuple

import numpy as np
import soundfile
import soxr

from benchmarks.data.varied_speech import pcm
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, cpu_seconds, pin, recurra_server
from benchmarks.rounds import medians, run_async
from benchmarks.tagging import STARTERS
from recurra.api.decoding import DEFAULT_DECODING
from recurra.client import AsyncClient, AudioFormat, Client, Decoding, Result, errors
from recurra.kinds.base import bytes_cost
from recurra.metrics.wer import transcript_scores
from recurra.tasks.transcribe import data
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.text.spacing import words_of

NAME, RATE, CHUNK_S = "en-speech", 8000, 0.1
PHONE = AudioFormat(RATE)
CARRIED = 750  # live streams, by one core of the machine that the docs describe


def clips(options, name):
    """Return the waveforms and the transcripts in the manifest called `name`."""
    examples = data.read_examples(str(options.speech / f"{name}.csv"), TranscribeRecipe())
    return [soundfile.read(clip.path)[0] for clip in examples], [clip.text for clip in examples]


def chunked(samples, form):
    size = int(form.rate * CHUNK_S) * form.frame_bytes
    return [samples[at : at + size] for at in range(0, len(samples), size)]


def streamed(client, waves, form=PHONE, **decoding):
    """Stream each waveform in chunks of `CHUNK_S`, and return the transcripts."""

    def one(wave):
        chunks = chunked(pcm(wave), form)
        updates = client.stream(NAME, chunks, audio=form, decoding=Decoding(**decoding))
        return Result([item for update in updates for item in update.final]).text

    return list(map(one, waves))


def accuracy(options):
    """Tabulate error rates on the test sets, as they are and at other rates, levels and noise."""
    waves, texts = clips(options, "an4-test")
    rng = np.random.default_rng(0)

    def noise(count, decibels):
        return rng.standard_normal(count) * 10 ** (decibels / 20)

    def padded(wave, decibels):
        return np.concatenate([noise(RATE, decibels), wave, noise(RATE, decibels)])

    def at(rate, wave):
        return soxr.resample(wave, RATE, rate)

    changes = {
        "as it is": (PHONE, lambda wave: wave),
        "16 kHz": (AudioFormat(16_000), partial(at, 16_000)),
        "44.1 kHz": (AudioFormat(44_100), partial(at, 44_100)),
        "44.1 kHz, stereo": (
            AudioFormat(44_100, channels=2),
            lambda wave: at(44_100, wave)[:, None] * [1, 0.6],
        ),
        "20 dB quieter": (PHONE, lambda wave: wave / 10),
        "1 s of silence on each side": (PHONE, partial(padded, decibels=-np.inf)),
        "1 s of noise at -60 dBFS on each side": (PHONE, partial(padded, decibels=-60)),
        "noise at -45 dBFS throughout": (PHONE, lambda wave: wave + noise(len(wave), -45)),
    }
    with recurra_server(STARTERS) as (address, _), Client(address) as client:
        errors = {
            f"AN4, {name}": transcript_scores(streamed(client, map(change, waves), form), texts)
            for name, (form, change) in changes.items()
        }
        for name, (some, wanted) in {
            "AN4": (waves, texts),
            "FSDD": clips(options, "fsdd-test"),
        }.items():
            if name == "FSDD":
                errors[name] = transcript_scores(streamed(client, some), wanted)
            together = streamed(client, [np.concatenate([padded(w, -70) for w in some] * 3)])
            errors[f"{name}, thrice as one stream"] = {
                "wer": transcript_scores(together, [" ".join(wanted * 3)])["wer"]
            }
        noisy = [wave + noise(len(wave), -45) for wave in waves]
        return {
            "Speech, test sets": errors,
            "Boosting, AN4 in noise": boosting(client, noisy, texts),
        }


def boosting(client, waves, texts):
    """Measure how phrase boosting changes the recall of the phrases, and the WER of the rest.

    The phrases are the test set's spelled names and places, as a directory would hold them.
    """
    wanted = [" ".join(words_of(text)) for text in texts]
    phrases = {text for text in wanted if re.fullmatch(r"\w( \w){3,}", text)}

    def figures(**decoding):
        got = streamed(client, waves, **decoding)
        hits = [f" {b} " in f" {a} " for a, b in zip(got, wanted, strict=True) if b in phrases]
        others = [pair for pair in zip(got, wanted, strict=True) if pair[1] not in phrases]
        rest = transcript_scores(*zip(*others, strict=True))["wer"]
        return {f"recall of {len(hits)}": 100 * np.mean(hits), "wer of the rest": rest}

    return {"no phrases": figures(), f"{len(phrases)} phrases": figures(phrases=sorted(phrases))}


class LiveAudio(NamedTuple):
    """What live streams send, and to which model. The chunks are of equal length."""

    model: str
    format: AudioFormat
    chunks: list[bytes]
    decoding: Decoding = DEFAULT_DECODING


def live_an4(waves):
    return LiveAudio(NAME, PHONE, chunked(pcm(np.concatenate(waves)), PHONE)[:-1])


async def real_time(address, pid, audio, count, seconds, during=None):
    """Measure the CPU cost and reply latency of `count` streams of live audio.

    Each stream sends chunks at speaking pace whatever the server does, at a phase of its own.
    Latency counts from when the chunk was due. `during` is a coroutine function to run meanwhile.
    """
    clock, waits, chunks = time.perf_counter, [], audio.chunks
    chunk_s = len(chunks[0]) / audio.format.frame_bytes / audio.format.rate

    async def read(stream, due):
        async for _ in stream:
            while len(due) * cost > stream.pending:
                waits.append(clock() - due.popleft())

    async with AsyncClient(address) as client:
        open_one = partial(client.open, audio.model, audio=audio.format, decoding=audio.decoding)
        streams = await asyncio.gather(*(open_one() for _ in range(count)))
        if during:
            beside = asyncio.create_task(during(client))
        dues, cost = [deque() for _ in streams], bytes_cost(len(chunks[0]))
        readers = list(map(asyncio.create_task, map(read, streams, dues)))
        start, warm = clock(), int(count / chunk_s)
        for number in range(warm + int(seconds * count / chunk_s)):
            turn, index = divmod(number, count)
            if (wait := (due := start + number * chunk_s / count) - clock()) > 0:
                await asyncio.sleep(max(wait, 0.001))
            if number == warm:
                cpu, first = cpu_seconds(pid), len(waits)
            dues[index].append(due)
            await streams[index].send(chunks[(turn + len(chunks) * index // count) % len(chunks)])
        while any(dues):
            await asyncio.sleep(0.001)
        cpu = cpu_seconds(pid) - cpu
        if during:
            beside.cancel()
        for stream in streams:
            await stream.cancel()
        await asyncio.gather(*readers)
    p50, p99 = np.percentile(waits[first:], [50, 99]) * 1000
    return {"cpu ms a second of audio": 1000 * cpu / seconds / count, "p50 ms": p50, "p99 ms": p99}


class Sphinx:
    """PocketSphinx's own US English acoustic model, with AN4's dictionary and language model."""

    def __init__(self, options):
        from pocketsphinx import Decoder

        files = {kind: options.work / f"an4.{kind}" for kind in ("dic", "lm")}
        for kind, path in files.items():
            path.write_bytes(gzip.decompress((options.an4 / f"an4.{kind}.gz").read_bytes()))
        self._decoder = Decoder(dict=str(files["dic"]), lm=str(files["lm"]), loglevel="FATAL")

    def run(self, waves, texts):
        """Return PocketSphinx's CPU cost and WER.

        It runs in this process, so it pays for no transport. Resampling is not timed.
        """
        form, decoder, got = AudioFormat(16_000), self._decoder, []
        scripts = [chunked(pcm(soxr.resample(wave, RATE, form.rate)), form) for wave in waves]
        pin(SERVER_CORE)
        started = time.thread_time()
        for script in scripts:
            decoder.start_utt()
            for chunk in script:
                decoder.process_raw(chunk)
            decoder.end_utt()
            got.append(decoder.hyp().hypstr if decoder.hyp() else "")
        spent = time.thread_time() - started
        pin(CLIENT_CORE)
        cost = 1000 * spent / (sum(map(len, waves)) / RATE)
        return {"cpu ms a second of audio": cost, "wer": transcript_scores(got, texts)["wer"]}


def speed(options):
    """Compare the CPU cost of a second of audio in Recurra and in PocketSphinx."""
    waves, texts = clips(options, "an4-test")
    audio, sphinx = live_an4(waves), Sphinx(options)
    with recurra_server(STARTERS) as (address, pid), Client(address) as client:
        wer = {"wer": transcript_scores(streamed(client, waves), texts)["wer"]}

        def live(count):
            return run_async(real_time(address, pid, audio, count, 2 * options.seconds)) | wer

        def bulk():
            examples = (
                data.read_examples(str(options.speech / "an4-test.csv"), TranscribeRecipe()) * 10
            )
            cpu = cpu_seconds(pid)
            scores = data.evaluate(examples, partial(client.predict_many, NAME))
            cost = 1000 * (cpu_seconds(pid) - cpu) / sum(clip.seconds for clip in examples)
            return {"cpu ms a second of audio": cost, "wer": scores["wer"]}

        sides = {f"Recurra, {n:,} live streams": partial(live, n) for n in (200, 750)}
        sides |= {"Recurra, FLAC files": bulk, "PocketSphinx": partial(sphinx.run, waves, texts)}
        return {"Speech, one core": medians(options.rounds, sides)}


def overload(options):
    """Offer twice as many live streams as one core can serve, with and without `--max-streams`.

    Streams that are refused try again every second.
    """
    waves, _ = clips(options, "an4-test")
    audio, refusals, seconds = live_an4(waves), [], 4 * options.seconds

    async def knock(client, number):
        await asyncio.sleep(number / CARRIED)
        while True:
            started = time.perf_counter()
            try:
                await client.open(NAME, audio=PHONE)
            except errors.ServerFull:
                refusals.append(time.perf_counter() - started)
            await asyncio.sleep(1)

    async def excess(client):
        await asyncio.gather(*(knock(client, number) for number in range(CARRIED)))

    def capped():
        refusals.clear()
        with recurra_server(STARTERS, "--max-streams", CARRIED) as server:
            found = run_async(real_time(*server, audio, CARRIED, seconds, excess))
        slowest = 1000 * np.percentile(refusals, 99)
        return found | {"refusals": len(refusals), "their p99 ms": slowest}

    def uncapped():
        with recurra_server(STARTERS) as server:
            return run_async(real_time(*server, audio, 2 * CARRIED, seconds))

    sides = {f"--max-streams {CARRIED}": capped, "No cap": uncapped}
    return {f"{2 * CARRIED:,} live streams": medians(options.rounds, sides)}
