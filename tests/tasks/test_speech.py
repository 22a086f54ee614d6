"""A recogniser that is really trained, through the command line, the client and bare stubs."""

import json
import re
import subprocess
import time

import grpc
import numpy as np
import pytest

from fixtures.audio import audio_file, raw_audio, tone_audio, write_tone_clips
from fixtures.processes import CLI, Server, recurra
from fixtures.results import finals
from recurra.catalog.local import Local
from recurra.client import Audio, AudioFormat, Client, Decoding, errors
from recurra.tasks.transcribe import clips
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

PHONE = AudioFormat(8000)
SONG = np.concatenate([tone_audio(["do", "re"]), np.zeros(12_000), tone_audio(["mi", "a", "mi"])])
SMALL = [
    "--set",
    "hidden=48",
    "--set",
    "layers=1",
    "--set",
    "epochs=10",
    "--set",
    "mels=20",
    "--set",
    "learning_rate=0.01",
    "--set",
    "speed_change=0.03",
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("speech")
    recurra(
        "train",
        "transcribe",
        "--train",
        write_tone_clips(made, 150),
        "--name",
        "songs",
        "--models",
        made,
        *SMALL,
    )
    (made / "song.wav").write_bytes(audio_file(SONG))
    return made


@pytest.fixture(scope="module")
def served(folder):
    with Server(folder) as running:
        yield running
        assert "traceback" not in running.log().lower()


@pytest.fixture(scope="module")
def client(served):
    with Client(served.address) as made:
        yield made


def test_both_recipes_learn(folder):
    recurra(
        "train",
        "transcribe",
        "--train",
        folder / "0.csv",
        "--name",
        "whole",
        "--recipe",
        "whole",
        "--models",
        folder,
        *SMALL,
    )
    for name in ("songs", "whole"):
        scores = json.loads(
            recurra(
                "eval", name, write_tone_clips(folder, 30, 1), "--models", folder, "--json"
            ).stdout
        )
        assert (scores["wer"] < 5, scores["cer"] < 5, scores["clips"]) == (True, True, 30)


def test_a_corpus_need_not_fit_in_memory(folder, monkeypatch):
    from recurra.tasks.transcribe import data

    monkeypatch.setattr(clips, "_KEPT_BYTES", 100_000)
    examples = data.read_examples(str(folder / "0.csv"), TranscribeRecipe())
    audio = clips.ClipAudio(examples, 80)
    assert [len(audio[n]) for n in range(150)] == [clip.frames for clip in examples]
    assert 0 < sum(samples.nbytes for samples in audio._kept.values()) <= 100_000


def test_interim_text_grows_and_each_pause_brings_a_final(client):
    samples, updates = raw_audio(SONG, PHONE), []
    with client.open("songs", audio=PHONE, decoding=Decoding(alternatives=2)) as stream:
        for at in range(0, len(samples), 1600):
            stream.send(samples[at : at + 1600])
            updates.append(stream.receive())
        assert [u.text for u in finals(updates)] == ["do re"]
        stream.close()
        updates += stream
    assert {"do", "do re", "mi", "mi a"} <= {
        u.provisional[0].text for u in updates if u.provisional
    }
    assert updates[-1].provisional == []
    first, second = finals(updates)
    assert [first, second] == client.predict(
        "songs", Audio(audio_file(SONG)), decoding=Decoding(alternatives=2)
    ).utterances
    assert (second.text, second.confidence) == second.alternatives[0] and second.confidence > 0.5
    middles = [(word.start_s + word.end_s) / 2 for word in first.words + second.words]
    assert middles == pytest.approx([0.24, 0.6, 2.58, 2.94, 3.3], abs=0.3)


@pytest.mark.parametrize(
    "form",
    [AudioFormat(8000, "mulaw"), AudioFormat(16_000, "alaw", 2), AudioFormat(44_100, "float32", 3)],
    ids=str,
)
def test_speech_that_runs_to_the_last_sample_in_any_format(client, form):
    wave = tone_audio(["re", "do", "mi"], form.rate)[: int(-0.14 * form.rate)]
    assert [
        u.text for u in finals(client.stream("songs", [raw_audio(wave, form)], audio=form))
    ] == ["re do mi"]


def test_files_of_every_kind_and_size(client):
    files = [
        audio_file(tone_audio(["mi", "do"], 48_000), 48_000, *kind)
        for kind in [["WAV"], ["FLAC"], ["OGG"], ["OGG", "OPUS"], ["MP3"]]
    ]
    large = audio_file(np.tile(tone_audio(["mi", "do"], 48_000, 0.3), 40), 48_000)
    assert len(large) > 4 * 2**20
    silent = [b"", audio_file(np.zeros(0)), audio_file(np.zeros(80_000))]
    texts = [
        result.text for result in client.predict_many("songs", map(Audio, [*files, large, *silent]))
    ]
    assert texts == ["mi do"] * 5 + [" ".join(["mi do"] * 40), "", "", ""]


def test_a_long_stream_takes_no_more_memory(served, client):
    minute = raw_audio(np.resize(SONG, 60 * len(SONG) // 3), PHONE)
    sizes, words = [], 0
    for update in client.stream("songs", [minute] * 30, audio=PHONE):
        words += sum(len(utterance.words) for utterance in update.final)
        sizes.append(served.megabytes())
    assert words == 30 * 20 * 5
    assert sizes[-1] - sizes[len(sizes) // 4] < 8


def test_bad_audio_fails_its_own_stream_alone(client):
    form = AudioFormat(8000, "float32")
    good = raw_audio(SONG, form)
    with client.open("songs", audio=form) as innocent:
        for chunk, message in [
            (np.full(4000, np.nan, "<f4").tobytes(), "NaN"),
            (np.full(4000, 3e4, "<f4").tobytes(), "floats run from -1 to 1"),
            ("text", "takes audio"),
        ]:
            with pytest.raises(errors.BadInput, match=message):
                list(client.stream("songs", [good[:999], b"\0", chunk], audio=form))
        innocent.send(good)
        innocent.close()
        assert [u.text for u in finals(innocent)] == ["do re", "mi a mi"]


def test_a_model_takes_its_own_kind_of_input_and_settings(server):
    with Client(server.address) as client:
        for model, data, decoding, message in [
            ("speech-lstm", "words", Decoding(), "takes audio"),
            ("bilstm-tagger", Audio(audio_file(SONG)), Decoding(), "takes text"),
            ("speech-lstm", audio_file(SONG), Decoding(), r"Audio\(data\)"),
            ("speech-lstm", Audio(b""), Decoding(phrases="do"), "list of str"),
            (
                "speech-lstm",
                Audio(b""),
                Decoding(phrases=["do"], boost=float("nan")),
                "from 0 to 10",
            ),
            ("speech-lstm", Audio(b""), Decoding(phrases=["do"] * 1001), "limit is 1,000"),
            ("speech-lstm", Audio(b""), Decoding(max_tokens=3), "no max_tokens"),
            ("translator-lstm", "words", Decoding(phrases=["do"]), "no phrases"),
        ]:
            with pytest.raises((errors.BadInput, errors.TooLarge), match=message):
                client.predict(model, data, decoding=decoding)
        with pytest.raises(errors.BadInput, match="takes text"):
            list(client.stream("bilstm-tagger", [b"\0\0"], audio=PHONE))


def test_bare_stubs(served):
    def config(**form):
        return pb.StreamSpeechRequest(config={"model": "songs", "audio": form})

    good, samples = config(encoding="ENCODING_PCM16", sample_rate_hz=8000), raw_audio(SONG, PHONE)
    with grpc.insecure_channel(served.address) as channel:
        stub = InferenceStub(channel)
        pieces = [
            pb.StreamSpeechRequest(audio=samples[at : at + 321])
            for at in range(0, len(samples), 321)
        ]
        responses = list(stub.StreamSpeech(iter([good, *pieces])))
        assert responses[0].model == "songs@1"
        assert [u.text for response in responses for u in response.final] == ["do re", "mi a mi"]
        for requests, message in [
            (pieces[:1], "first message"),
            ([good, good], "first message"),
            ([pb.StreamSpeechRequest(config={"model": "songs"})], "stated format"),
            ([config(sample_rate_hz=8000)], "`encoding` must be one of"),
            ([config(encoding="ENCODING_ALAW", sample_rate_hz=2**31)], "sample rate"),
        ]:
            with pytest.raises(grpc.RpcError, match=message) as caught:
                list(stub.StreamSpeech(iter(requests)))
            assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT

        half_hour = {"audio": {"data": audio_file(np.zeros(4000 * 1900, np.int16), 4000, "FLAC")}}
        with pytest.raises(grpc.RpcError, match=r"input 2: .*limit of 3600 s"):
            stub.Predict(pb.PredictRequest(model="songs", inputs=[half_hour] * 2))
        with pytest.raises(grpc.RpcError, match="one entry for each chunk"):
            list(stub.Multiplex(iter([pb.MultiplexRequest(data=[b"\0"])])))


def test_predict_prints_lines_json_and_subtitles(folder, served):
    song, local = folder / "song.wav", ["--models", folder]
    assert recurra("predict", "songs", song, "-", *local, stdin=b"").stdout == "do re mi a mi\n\n"
    answer = json.loads(
        recurra(
            "predict", "songs", "--json", "--server", served.address, stdin=song.read_bytes()
        ).stdout
    )
    result = Local(folder).predict("songs", Audio.read(song))
    assert (answer["text"], answer["score"]) == (result.text, round(result.score, 4))
    assert answer["utterances"][1]["words"][0]["start_s"] == result.utterances[1].start_s
    clock = r"00:00:0\d{0}\d{{3}} --> 00:00:0\d{0}\d{{3}}\n"
    srt, vtt = (
        recurra("predict", "songs", song, "--format", kind, *local).stdout
        for kind in ("srt", "vtt")
    )
    assert re.fullmatch("1\n{0}do re\n\n2\n{0}mi a mi\n\n".format(clock.format(",")), srt)
    assert re.fullmatch("WEBVTT\n\n{0}do re\n\n{0}mi a mi\n\n".format(clock.format(r"\.")), vtt)
    (folder / "words.txt").write_text("Do\nMI\n\n")
    assert set(
        recurra(
            "predict", "songs", song, "--vocabulary", folder / "words.txt", "--phrase", "a", *local
        ).stdout.split()
    ) == {"do", "mi", "a"}


def test_a_bad_file_is_named_and_those_before_it_are_answered(folder, served):
    (folder / "cut.flac").write_bytes(audio_file(SONG, kind="FLAC")[:-2000])
    for where in (["--models", folder], ["--server", served.address]):
        done = recurra(
            "predict", "songs", folder / "song.wav", folder / "cut.flac", *where, check=False
        )
        assert done.stdout == "do re mi a mi\n"
        assert re.fullmatch(r"error: \S+cut.flac: the audio file is truncated.*\n", done.stderr)


def test_stream_takes_a_file_at_speaking_pace_or_a_pipe(folder, served):
    remote, started = ["--server", served.address], time.monotonic()
    lines = recurra("stream", "songs", folder / "song.wav", "--json", *remote).stdout.splitlines()
    assert time.monotonic() - started > len(SONG) / 8000
    events = [(line["text"], line["final"]) for line in map(json.loads, lines)]
    assert events[0] == ("do", False)
    assert [text for text, final in events if final] == ["do re", "mi a mi"]
    raw = raw_audio(SONG, AudioFormat(8000, "mulaw"))
    assert (
        recurra("stream", "songs", "--rate", 8000, "--encoding", "mulaw", *remote, stdin=raw).stdout
        == "do re\nmi a mi\n"
    )
    assert (
        "give --rate" in recurra("stream", "songs", *remote, stdin=b"\1" * 999, check=False).stderr
    )

    with subprocess.Popen(
        [*CLI, "stream", "songs", "--models", folder], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as live:
        live.stdin.write(audio_file(SONG)[:44_000])
        live.stdin.flush()
        assert live.stdout.readline() == b"do re\n"  # while the recorder is still running


@pytest.mark.parametrize("via", ["multiplex", "calls", "predict"])
def test_bench_counts_seconds_of_audio(folder, served, via):
    options = ["--streams", 4, "--seconds", 0.3, "--via", via, "--server", served.address, "--json"]
    assert (
        json.loads(recurra("bench", "songs", folder / "song.wav", *options).stdout)["items_per_s"]
        > 0
    )
