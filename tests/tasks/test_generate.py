"""The generate task: sampling, scoring, stop strings, and training with carried state."""

import asyncio
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.models import GENERATORS
from fixtures.processes import recurra
from fixtures.results import finals, join_passages
from fixtures.text import TEXT, labelled_texts
from recurra.api.jobs import Watcher
from recurra.catalog.local import Local
from recurra.client import FLUSH, AsyncClient, Boundary, Decoding, errors
from recurra.engine.search import sampling
from recurra.tasks.generate import codec, lines
from recurra.tasks.generate.recipe import GenerateRecipe
from recurra.tasks.generate.training import GenerateTraining
from recurra.text.subwords import END
from recurra.training.group import Group
from recurra.training.loop import fit

SCORING = Decoding(score_only=True)
CORPUS = "".join(f"{text}\n" for text, _ in labelled_texts(300))


@pytest.fixture(scope="module")
def local(store):
    return Local(store.root, int8=False)


@pytest.mark.parametrize(
    "settings, wanted",
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_k": 999}, [0.1, 0.4, 0.2, 0.3]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_worked_out_by_hand(settings, wanted):
    places, count = [0, 127, 128, 299], 2000
    scores = np.full((count, 300), -np.inf, np.float32)
    scores[:, places] = np.log([0.1, 0.4, 0.2, 0.3])
    ids = sampling.choose(scores, [Decoding(**settings)] * count, np.arange(count) / count)
    assert set(ids) == {place for place, share in zip(places, wanted, strict=True) if share}
    assert np.bincount(ids, minlength=300)[places] / count == pytest.approx(wanted, abs=1e-3)


def test_random_draws_are_uniform_along_a_text_and_across_seeds():
    count = 20_000
    for seeds, positions in ([2**64 - 1] * count, range(count)), (range(count), [0] * count):
        chances = sampling.uniform(list(seeds), list(positions))
        assert np.histogram(chances, 10, (0, 1))[0] / count == pytest.approx([0.1] * 10, abs=0.01)
        assert abs(np.corrcoef(chances[1:], chances[:-1])[0, 1]) < 0.03


def log_probabilities(trainable, ids):
    decoder = trainable.decoder
    y, _ = decoder(torch.tensor([END, *ids])[:, None], torch.zeros(1, decoder.state_size), None)
    return decoder.head(y[:, 0]).log_softmax(-1)


@pytest.mark.parametrize("name", GENERATORS)
def test_scores_are_pytorchs_and_run_on_from_line_to_line(local, trainables, name):
    parts = [line + "\n" for line in TEXT.split("\n")]
    ids = [i for line in parts for i in trainables[name].codec.encode(line)]
    wanted = log_probabilities(trainables[name], ids)[range(len(ids)), ids].tolist()
    result = local.predict(name, TEXT, decoding=SCORING)
    tokens = [token for passage in result.passages for token in passage.tokens]
    assert [token.score for token in tokens] == pytest.approx(wanted, abs=1e-4)
    assert (result.text, result.score) == (TEXT, pytest.approx(sum(wanted), abs=1e-3))
    assert [TEXT[token.start : token.end] for token in tokens] == [token.text for token in tokens]
    assert "".join("".join(token.text for token in tokens).split()) == "".join(TEXT.split())
    again = finals(local.stream(name, [*TEXT, FLUSH, FLUSH, TEXT + "\n"], decoding=SCORING))
    assert again[:2] == result.passages
    assert [passage.score for passage in again[2:]] == [passage.score for passage in again[:2]]


def test_greedy_text_is_pytorchs(local, trainables):
    trainable = trainables["generator-words"]
    ids, total = trainable.codec.encode("the dog"), 0
    for _ in range(9):
        score, best = log_probabilities(trainable, ids)[-1].max(0)
        ids, total = [*ids, int(best)], total + score.item()
    for settings in ({"temperature": 0}, {"top_k": 1, "seed": 5}):
        result = local.predict("generator-words", "the dog", decoding=Decoding(**settings))
        assert trainable.codec.encode(result.text.replace("\n", " <unk> ")) == [
            i * (i != END) for i in ids[2:]
        ]
        assert result.score == pytest.approx(total, abs=1e-3)


@pytest.mark.parametrize("name", GENERATORS)
@given(seed=st.integers(0, 99), at=st.integers(0, 60), size=st.integers(1, 9))
def test_text_ends_before_a_stop_string_and_streams_none_of_it(local, name, seed, at, size):
    free = Decoding(max_tokens=60, seed=seed)
    (full,) = local.predict(name, "a", decoding=free).passages
    stop = full.text[at : at + size] or "never"
    stopping = free._replace(stop=["☃☃", stop])
    (got,) = join_passages(finals(local.stream(name, ["a"], decoding=stopping)))
    assert (got.text, got.cut_short) == (full.text.partition(stop)[0], stop not in full.text)
    assert not full.cut_short


@pytest.mark.parametrize("name", GENERATORS)
async def test_a_seed_gives_the_same_text_alone_and_under_load(server, name):
    mixed = [
        Decoding(max_tokens=20 + n, seed=n, top_p=1 - n % 3 / 9, top_k=n % 4 * 5) for n in range(40)
    ]
    async with AsyncClient(server.address) as client:

        async def streamed(prompt, decoding):
            return finals([one async for one in client.stream(name, prompt, decoding=decoding)])

        alone = [await client.predict(name, TEXT[:n], decoding=one) for n, one in enumerate(mixed)]
        *together, scored = await asyncio.gather(
            *(streamed(TEXT[:n], one) for n, one in enumerate(mixed)), streamed(TEXT, SCORING)
        )
        assert scored == (await client.predict(name, TEXT, decoding=SCORING)).passages
    assert list(map(join_passages, together)) == [result.passages for result in alone]
    assert len({result.text for result in alone}) == len(mixed) and min(map(len, together)) > 1


@pytest.mark.parametrize("name", GENERATORS)
def test_each_prompt_starts_afresh_and_a_last_space_ends_its_word(local, name):
    first, second = join_passages(
        finals(local.stream(name, ["the ", FLUSH, FLUSH, ["the"], FLUSH]))
    )
    assert (first.text, first[1:3], second[1:3]) == (second.text, (0, 4), (4, 8))
    assert local.predict(name, "").text


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"temperature": math.nan}, "temperature is a number from 0 to 100"),
        ({"top_p": 1.5}, "top_p is a number from 0 to 1"),
        ({"seed": -1}, "seed is a whole number"),
        ({"max_tokens": 8193}, "the limit is 8192"),
        ({"stop": [""]}, "cannot be empty"),
        ({"stop": "."}, "a list of str"),
        ({"beam": 2}, "a language model takes no beam"),
        ({"score_only": True, "top_k": 3}, "scoring takes no top_k"),
    ],
)
def test_bad_settings_are_named(local, settings, message):
    with pytest.raises(errors.RecurraError, match=message):
        local.predict("generator-words", "a", decoding=Decoding(**settings))


def test_a_long_line_is_scored_in_parts_and_flagged(local):
    text = "dog " * 600 + "x" * 2500
    passages = local.predict("generator-words", text, decoding=SCORING).passages
    assert [(len(one.text), one.boundary) for one in passages] == [
        (1999, Boundary.SENTENCE), (400, Boundary.FORCED), (2000, Boundary.FORCED), (501, Boundary.FORCED),
    ]  # fmt: skip
    pieces = [text[at : at + 333] for at in range(0, len(text), 333)]
    assert finals(local.stream("generator-words", pieces, decoding=SCORING)) == passages


@pytest.fixture(scope="module", params=["subwords", "characters"])
def pieces(request):
    return codec.fit(lines.cut(CORPUS)[0], GenerateRecipe(units=request.param, pieces=330))


@given(st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁\n\r")))
def test_any_line_survives_the_codec(pieces, text):
    ids = pieces.encode(text + "\n")
    assert b"".join(pieces.token_bytes[i] for i in ids).decode() == text + "\n"
    assert "".join((text + "\n")[a:b] for a, b in pieces.spans(text + "\n", ids)) == text + "\n"


def test_state_is_carried_from_batch_to_batch_and_through_a_checkpoint(tmp_path):
    """Only the state can tell which "a" this is, since a batch is one character long."""
    text, sizes = ["aab" * 90], {"hidden": 16, "embedding": 16, "layers": 1, "learning_rate": 0.03}
    recipe = GenerateRecipe(
        units="characters", bptt=1, epochs=8, dropout=0, token_dropout=0, **sizes
    )

    class Interrupter(Watcher):
        stop_at = 2

        def advanced(self, done, loss):
            if done > self.stop_at:
                raise KeyboardInterrupt

    def train(checkpoint, stop_at=2):
        torch.manual_seed(0)
        trainable, Interrupter.stop_at = GenerateTraining(recipe, text, text), stop_at
        fit(trainable, recipe, Group(torch.device("cpu")), checkpoint, Interrupter())
        with torch.no_grad():
            return trainable.dev_score(torch.device("cpu"))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("recurra.training.loop._CHECKPOINT_EVERY_S", 0)
        train(tmp_path / "checkpoint", 0.2)
    assert train(tmp_path / "checkpoint") == train(None) < 1.3  # with no state, 2 ** (2 / 3)


def test_words_need_spaces():
    text = ["x" * 9000]
    with pytest.raises(errors.BadInput, match="use --set units=subwords"):
        GenerateTraining(GenerateRecipe(units="words"), text, text)


def test_from_a_file_to_text_and_scores_on_the_command_line(tmp_path):
    (tmp_path / "text").write_text(CORPUS)
    store = "--models", tmp_path / "models"
    sets = [
        f"--set={one}"
        for one in ("hidden=32", "embedding=32", "epochs=8", "units=words", "learning_rate=0.02")
    ]
    recurra("train", "generate", "--train", tmp_path / "text", "--name", "m", *sets, *store)
    report = json.loads(recurra("eval", "m", tmp_path / "text", "--json", *store).stdout)
    assert report["tokens"] == len(CORPUS.split()) + 300 and 2 < report["perplexity"] < 6
    options, prompts = ("--seed", 3, "--top-k", 2, "--stop", r"\n", *store), "the old\nevery dog"
    written = recurra("predict", "m", *options, stdin=prompts).stdout
    assert [line[-2:] for line in written.splitlines()] == [" .", " ."]
    assert recurra("stream", "m", *options, stdin=prompts).stdout == written
    scored = recurra(
        "predict",
        "m",
        "--score",
        "--json",
        *store,
        stdin="a dog asked a cat .\na a . asked cat dog",
    )
    likely, unlikely = map(json.loads, scored.stdout.splitlines())
    assert likely["score"] > unlikely["score"] + 5
    assert sum(token["score"] for token in likely["tokens"]) == pytest.approx(
        likely["score"], abs=1e-3
    )
