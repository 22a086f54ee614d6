"""The transcribe task's training data: manifests, clips and transcripts."""

import json

import numpy as np
import pytest

from fixtures.audio import audio_file, tone_audio
from recurra.core.errors import BadInput
from recurra.tasks.transcribe import data
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.text.spacing import joined, words_of

WAVE = tone_audio(["do", "re", "mi"] * 8, 16_000) + np.random.default_rng(0).normal(
    0, 0.01, 140_160
)


def test_transcripts_lose_case_punctuation_and_markup():
    assert words_of("<s> “Don’t,” said Zoë—twenty-one [noise] 'times'.</s>") == [
        "don't",
        "said",
        "zoë",
        "twenty",
        "one",
        "times",
    ]
    assert joined(words_of("我用 Python。好")) == "我用 python 好"
    assert words_of("नमस्ते दुनिया") == ["नमस्ते", "दुनिया"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.wav", "clips/b, c.wav"):
        (tmp_path / name).write_bytes(audio_file(WAVE[:16_000]))
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        'path,text\na.wav,"Do ""re"""\n"clips/b, c.wav",mi\n',
        "\ufeffMy corpus\r\n\r\nWav Filename;Size;TRANSCRIPT;\r\na.wav;1;do re;\r\n;;;\r\nclips\\b, c.wav;2;mi;\r\n",
        'client_id\tpath\tsentence\tup_votes\nx\ta.wav\t"Do re\t2\ny\tb, c.wav\tMi."\t\n',
        '\n{"audio_filepath": "a.wav", "duration": 2, "text": "do re"}\n\n{"text": "mi", "audio_filepath": "clips/b, c.wav"}',
        'text\tfile\n"do\nre"\ta.wav\n"mi\t&nbsp;"\tb, c.wav',
        'text|file\n"do\nre"|a.wav\nmi|b, c.wav',
    ],
)
def test_manifests_as_people_save_them(folder, text):
    (folder / "list").write_bytes(text.encode())
    clips = data.read_examples(str(folder / "list"), TranscribeRecipe())
    assert [(clip.path, words_of(clip.text), clip.seconds) for clip in clips] == [
        (str(folder / "a.wav"), ["do", "re"], 2),
        (str(folder / "clips/b, c.wav"), ["mi"], 2),
    ]


def test_a_clip_may_be_a_part_of_its_file(folder):
    (folder / "list").write_text(
        json.dumps({"audio_filepath": "a.wav", "offset": 0.5, "duration": 1, "text": "re"})
    )
    (clip,) = data.read_examples(str(folder / "list"), TranscribeRecipe())
    assert clip.audio().data == audio_file(WAVE[:16_000])[44:][8000:24_000]


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "is empty"),
        ("a.wav,do\n", "needs a header with the audio"),
        ("path,text\n", "no transcribed clips"),
        ("path,text\na.wav,do\nz.wav,re\n", "list:3: cannot read .*z.wav"),
        ("path,text\nlist,do\n", "list:2: .*not a WAV"),
        ("path,text\na.wav,do, re\n", "list:2: expected 2 columns, found 3"),
        ('path,text\na.wav,"do\na.wav,re\n', "check the quotes"),
        ("path,text,offset\na.wav,do,9\n", "past its end"),
        ("path,text,offset\na.wav,do,soon\n", "number of seconds"),
        ('{"path": "a.wav", "text": "do"}\n{"path": "a.wav"}', "list:2: expected an object with"),
        ('{"path": "a.wav",\n"text": "do"}', "list:1: not one JSON object a line"),
    ],
)
def test_a_bad_manifest_names_its_line(folder, text, message):
    (folder / "list").write_text(text)
    with pytest.raises(BadInput, match=message):
        data.read_examples(str(folder / "list"), TranscribeRecipe())
