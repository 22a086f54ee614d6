"""An imported recogniser serves as our own do. Its model writes a token for each note."""

import base64
import json
import zlib

import numpy as np
import pytest

from benchmarks.data.varied_speech import pcm, varied_speech
from fixtures.audio import audio_file, raw_audio
from fixtures.engines import run_until_idle
from fixtures.environment import ROOT
from fixtures.note_recogniser import (
    GAP_S,
    NOTE_S,
    RATE,
    import_folder,
    notes,
    write_note_recogniser,
)
from fixtures.processes import Server, recurra
from fixtures.results import Near, finals
from recurra.api.config import StreamConfig
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, Local, predict_all
from recurra.client import FLUSH, Audio, AudioFormat, Client, Decoding
from recurra.core.errors import BadInput
from recurra.engine import checkpointing
from recurra.engine.engine import Engine
from recurra.runtime.device import Device
from recurra.store.store import Store
from recurra.training.plan import find_base

FORMAT = AudioFormat(RATE)
both_kinds = pytest.mark.parametrize("name", ["transducer", "ctc"])
both_searches = pytest.mark.parametrize("beam", [1, 4])


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("notes")
    for name in "transducer", "ctc":
        import_folder(write_note_recogniser(root / name, name == "ctc"), root / "store", name)
    return root / "store"


@pytest.fixture(scope="module")
def local(models):
    return Local(models, device="cpu")


def played(text, form=FORMAT):
    return Audio(raw_audio(notes(text, form.rate), form), form)


def chunks_of(audio, size=3201):
    return [audio.data[at : at + size] for at in range(0, len(audio.data), size)]


@both_kinds
@both_searches
def test_tokens_become_timed_words_and_a_pause_ends_an_utterance(local, name, beam):
    result = local.predict(name, played("do mi re . . hao do"), decoding=Decoding(beam=beam))
    assert [(one.text, one.forced) for one in result.utterances] == [("DOMI RE", False), ("好 DO", False)]  # fmt: skip
    words = [word for one in result.utterances for word in one.words]
    starts = [GAP_S + n * (NOTE_S + GAP_S) + pause for n, pause in [(0, 0), (2, 0), (3, 2), (4, 2)]]
    assert [word.start_s for word in words] == pytest.approx(starts, abs=0.13)
    assert all(word.start_s < word.end_s <= starts[-1] + NOTE_S + 1e-9 for word in words)
    rivalled = 1 / (1 + np.exp(-8 if name == "ctc" else -1))
    assert [word.confidence for word in words] == pytest.approx([1, rivalled, 1, 1], abs=0.1)


@pytest.mark.parametrize(
    "form", [AudioFormat(8000, "mulaw"), AudioFormat(22_050, "float32", 2), AudioFormat(48_000)]
)
def test_any_rate_and_encoding_is_understood(local, form):
    assert local.predict("transducer", played("do re mi", form)).text == "DO REMI"


@both_kinds
def test_silence_gives_nothing_and_a_last_note_is_flushed(local, name):
    silent = local.predict_many(name, [played(". ."), Audio(b"")])
    assert [result.utterances for result in silent] == [[], []]
    cut = played("do re").data[: 2 * int((2 * GAP_S + NOTE_S + 0.06) * RATE)]
    assert local.predict(name, Audio(cut, FORMAT)).text == "DO RE"


@both_searches
def test_a_stream_has_interim_text_and_its_final_comes_at_the_pause(local, beam):
    chunks = chunks_of(played("do re mi . ."))
    updates = list(local.stream("transducer", chunks, audio=FORMAT, decoding=Decoding(beam=beam)))
    interim = [update.provisional[0].text if update.provisional else "" for update in updates]
    assert list(dict.fromkeys(interim)) == ["", "DO", "DO RE", "DO REMI"]
    (at,) = [number for number, update in enumerate(updates) if update.final]
    assert at / 10 == pytest.approx(0.76 + 1.2, abs=0.25)
    assert set(interim[at:]) == {""}


@both_searches
def test_speech_with_no_pause_is_cut_by_30_s_and_loses_no_word(local, beam):
    result = local.predict("transducer", played("do re " * 55), decoding=Decoding(beam=beam))
    assert [one.forced for one in result.utterances] == [True, False]
    assert 20 <= result.utterances[0].end_s <= 30.2
    assert result.text.split() == ["DO", "RE"] * 55


def test_a_flush_starts_afresh(local):
    audio = played("do").data  # the decoder would forbid a second DO
    heard = finals(local.stream("transducer", [audio, FLUSH, FLUSH, audio], audio=FORMAT))
    assert [one.text for one in heard] == ["DO", "DO"]
    assert heard[1].start_s == pytest.approx(heard[0].start_s + GAP_S + NOTE_S)


def test_alternatives_have_their_probabilities(local):
    decoding = Decoding(beam=4, alternatives=2)
    (one,) = local.predict("transducer", played(". do re"), decoding=decoding).utterances
    assert [other.text for other in one.alternatives] == ["DO RE", "DO R"]
    assert [other.score for other in one.alternatives] == pytest.approx([0.731, 0.269], abs=0.01)
    assert one.confidence == one.alternatives[0].score


@pytest.mark.parametrize(
    "phrase, text",
    [("Ray", "DO RAY"), ("do, ray!", "DO RAY"), ("ray do", "DO REAY"), ("mi ray", "DO REAY"), ("r", "DO REAY")],
)  # fmt: skip
def test_only_a_whole_phrase_is_boosted_whatever_its_case_and_tokens(local, phrase, text):
    result = local.predict("transducer", played("do re ay"), decoding=Decoding(phrases=[phrase]))
    assert result.text == text
    assert result.score == pytest.approx(0.269 if "RAY" in text else 0.731, abs=0.01)


@pytest.mark.parametrize(
    "decoding, message",
    [
        (Decoding(phrases=["412"]), "cannot spell '412'"),
        (Decoding(phrases=["do"], beam=1), "greedy search cannot boost"),
        (Decoding(vocabulary=["do"]), "imported speech model takes no vocabulary"),
    ],
)
def test_options_that_cannot_be_met_are_refused(local, decoding, message):
    with pytest.raises(BadInput, match=message):
        local.predict("transducer", played("do"), decoding=decoding)


def test_fine_tuning_is_refused(models):
    with pytest.raises(BadInput, match="ctc@1 cannot be fine-tuned: it was imported"):
        find_base(Store(models), "transcribe", "ctc")


@pytest.mark.parametrize(
    "field, value",
    [(0, [3]), (0, [3, 99]), (1, 1e300), (2, [3, 99]), (2, [3]), (3, [9, 9]), (3, [1, 10**6]), (4, [2, 2]), (5, [" do", 0, 0])],
)  # fmt: skip
def test_a_checkpoint_with_an_impossible_hypothesis_is_refused(models, field, value):
    model, engine = Catalog(Store(models), Device(), LIMITS).get("transducer"), Engine(LIMITS)
    stream = engine.open(call := engine.start_call(), 0, model, StreamConfig(True, audio=FORMAT))
    engine.feed(stream, played("do re").data)
    run_until_idle(engine, call, [[]])
    saved = model.pipeline.dump_codec_state(stream.codec_state)
    head, state = checkpointing.save([stream])[0].data[4 : -len(saved)], json.loads(saved)

    def restore():
        body = head + json.dumps(state).encode()
        checkpointing.restore(stream, zlib.crc32(body).to_bytes(4, "little") + body, 0)

    restore()
    state[4][0][field] = value
    with pytest.raises(BadInput, match="no stream could have"):
        restore()


def test_the_command_line_and_a_server_take_it_as_any_recogniser(models, local, tmp_path):
    (tmp_path / "a.wav").write_bytes(audio_file(notes("do re . . do mi"), RATE))
    (tmp_path / "test.csv").write_text("path,text\na.wav,do re do\n")
    audio = played("do re . . do mi")
    with Server(models) as server, Client(server.address) as client:
        streamed = finals(client.stream("transducer", chunks_of(audio), audio=FORMAT))
        assert Near(streamed) == local.predict("transducer", audio).utterances
        where = "--server", server.address
        srt = recurra("predict", "transducer", tmp_path / "a.wav", "--format", "srt", *where).stdout
        scores = recurra("eval", "ctc", tmp_path / "test.csv", *where).stdout
    assert [cue.split("\n")[2] for cue in srt.strip().split("\n\n")] == ["DO RE", "DOMI"]
    assert "33.3" in scores


@pytest.mark.parametrize("name", ["zipformer-tiny", "zipformer2-ctc-tiny"])
def test_streams_with_different_searches_share_a_batch_and_change_nothing(sherpa_store, name):
    model, engine = Catalog(Store(sherpa_store(name)), Device(), LIMITS).get(name), Engine(LIMITS)
    options = [Decoding(), Decoding(beam=3), Decoding(beam=16), Decoding(phrases=["do"])] * 2
    inputs = [Audio(pcm(wave), FORMAT) for wave in varied_speech(len(options), 2)]
    call, results = engine.start_call(), [[] for _ in inputs]
    streams = [
        engine.open(call, n, model, StreamConfig(False, one.checked(), FORMAT))
        for n, one in enumerate(options)
    ]
    for at in range(0, len(inputs[0].data), 7001):
        for stream, one in zip(streams, inputs, strict=True):
            engine.feed(stream, one.data[at : at + 7001])
        run_until_idle(engine, call, results)
    for stream in streams:
        engine.close(stream)
    run_until_idle(engine, call, results)
    assert all(results)
    assert results == [
        predict_all(Engine(LIMITS), model, [one], decoding)[0].items
        for one, decoding in zip(inputs, options, strict=True)
    ]


@both_kinds
def test_a_stored_model_and_its_checkpoint_still_give_their_output(name):
    folder = ROOT / "tests/formats/sherpa-1"
    model, engine = Catalog(Store(folder), Device(), LIMITS).get(name), Engine(LIMITS)
    checkpoint = base64.b64decode(json.loads((folder / "checkpoints.json").read_text())[name])
    call, results = engine.start_call(), [[]]
    config = StreamConfig(True, Decoding(beam=4), FORMAT)
    stream = engine.resume(call, 0, model, config, checkpoint, 0)  # it follows 20,001 bytes
    engine.feed(stream, played("do re mi hao").data[20_001:])
    engine.close(stream)
    run_until_idle(engine, call, results)
    assert [one.text for one in results[0]] == ["DO REMI 好"]


def test_work_counts_the_window_that_a_last_sample_completes_and_a_flush_its_silence(sherpa_store):
    name = "zipformer-tiny"  # its first window needs 10 steps, and gives 8
    model, engine = Catalog(Store(sherpa_store(name)), Device(), LIMITS).get(name), Engine(LIMITS)
    stream = engine.open(call := engine.start_call(), 0, model, StreamConfig(True, audio=FORMAT))
    engine.feed(stream, bytes(10 * 1280 - 2))
    run_until_idle(engine, call, [[]])
    step_work = model.pipeline._model.step_work
    assert sum(model.pipeline.estimate_work(stream.codec_state, [bytes(2)], 1)) >= 8 * step_work
    assert sum(model.pipeline.estimate_work(stream.codec_state, [FLUSH], 1)) >= 24 * step_work
