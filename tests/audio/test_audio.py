"""Decoding audio files and raw samples, and resampling."""

import io
import struct
import time

import numpy as np
import pytest
import soundfile

from fixtures.audio import audio_file, raw_audio, tone_audio
from recurra.audio.pcm import SILENCE, to_mono
from recurra.audio.resample import hop_of, resample
from recurra.core.errors import BadInput, TooLarge
from recurra.core.recording import Allowance, Recording
from recurra.kinds.audio import SAMPLE_BYTES, Audio, AudioFormat

WAVE = tone_audio(["do", "re", "mi"] * 8, 16_000) + np.random.default_rng(0).normal(
    0, 0.01, 140_160
)
KINDS = [
    ("WAV", "PCM_16"),
    ("WAV", "PCM_24"),
    ("WAV", "ULAW"),
    ("RF64", "FLOAT"),
    ("FLAC", "PCM_16"),
    ("OGG", "VORBIS"),
    ("OGG", "OPUS"),
    ("MP3", None),
]


def decoded(file):
    recording = Recording(Audio(file), Allowance())
    return to_mono(b"".join(recording.blocks()), recording.format)


@pytest.mark.parametrize("kind, subtype", KINDS)
def test_a_file_decodes_in_blocks_as_it_does_whole_unless_it_is_truncated(kind, subtype):
    file = audio_file(np.stack([WAVE, WAVE / 2], 1), 16_000, kind, subtype)
    assert decoded(file) == pytest.approx(soundfile.read(io.BytesIO(file))[0].mean(1), abs=1e-6)
    for kept in (len(file) // 2, len(file) - 5):
        with pytest.raises(BadInput, match="truncated"):
            decoded(file[:kept])
    with pytest.raises(BadInput, match="header is damaged"):
        decoded(file[:20])


@pytest.mark.parametrize("size", [0, 0x7FFF_F000, 0x7FFF_FFFF, 0xFFFF_FFFF])
def test_a_wav_file_from_a_pipe_has_no_true_size_and_is_whole(size):
    file, field = audio_file(WAVE), struct.pack("<I", size)
    assert (
        decoded(file[:4] + field + file[8:40] + field + file[44:]).tolist()
        == decoded(file).tolist()
    )


def without_length(flac):
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]


def test_files_that_state_no_length_are_whole_or_refused():
    assert len(decoded(without_length(audio_file(WAVE, kind="FLAC")))) == len(WAVE)
    mp3 = audio_file(
        np.append(np.random.default_rng(0).normal(0, 0.2, 8000), [WAVE / 99] * 4), 16_000, "MP3"
    )
    second = mp3.index(mp3[:2], 100)
    try:
        assert len(decoded(mp3[second:])) >= 4 * len(WAVE)
    except BadInput as error:
        assert "does not state its length" in str(error)


def test_a_small_file_that_holds_hours_is_refused_by_its_header():
    file = audio_file(np.zeros(4000 * 3700, np.int16), 4000, "FLAC")
    assert len(file) < 100_000
    started = time.process_time()
    with pytest.raises(TooLarge, match=r"long\.flac: 3,700 s .* limit of 3600 s"):
        Recording(Audio(file, name="long.flac"), Allowance())
    assert time.process_time() - started < 1
    with pytest.raises(TooLarge, match="limit of 3600 s"):
        decoded(without_length(file))


@pytest.mark.parametrize(
    "audio, message",
    [
        (Audio(b"Dear reader, this is no sound."), "not a WAV, FLAC, Ogg or MP3"),
        (Audio(audio_file(WAVE, kind="AIFF")), "is AIFF; save it as"),
        (Audio(audio_file(WAVE, 1)), "sample rate is 1 Hz"),
        (Audio(b"", AudioFormat(10**9)), "from 4000 to 384000"),
        (Audio(b"", AudioFormat(8000, "opus")), "choose from: pcm16"),
        (Audio(b"", AudioFormat(8000, channels=65)), "65 channels"),
        (Audio("a.wav"), "audio is bytes"),
    ],
    ids=range(7),
)
def test_what_is_not_audio_is_named(audio, message):
    with pytest.raises(BadInput, match=message):
        Recording(audio)


@pytest.mark.parametrize("encoding", SAMPLE_BYTES)
def test_every_encoding_is_read_as_libsndfile_reads_it(encoding):
    form = AudioFormat(8000, encoding)
    samples = raw_audio(np.linspace(-1, 1, 70_000), form)
    subtype = {"pcm16": "PCM_16", "float32": "FLOAT"}.get(encoding, encoding[-4:].upper())
    wanted, _ = soundfile.read(
        io.BytesIO(samples), samplerate=8000, channels=1, format="RAW", subtype=subtype
    )
    assert to_mono(samples, form).tolist() == wanted.tolist()
    assert abs(to_mono(SILENCE[encoding], form)[0]) <= 8 / 32768


@pytest.mark.parametrize("rate", [4000, 11_025, 16_000, 22_050, 44_100, 48_000, 192_000])
def test_resampling_keeps_tones_and_drops_what_would_alias(rate):
    hop = hop_of(rate)

    def through(hertz):
        tone = np.sin(2 * np.pi * hertz * np.arange(50 * hop) / (100 * hop)).astype(np.float32)
        return resample(tone, hop, 80)[80:-80]

    for hertz in (200, 0.42 * min(rate, 8000)):
        assert through(hertz) == pytest.approx(
            np.sin(2 * np.pi * hertz * np.arange(80, 3920) / 8000), abs=2e-3
        )
    if rate > 9000:
        assert np.abs(through(4400)).max() < 1e-3
