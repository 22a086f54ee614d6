"""Taggers that learn to split text, and that find entities."""

import itertools
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.models import RAW_TEXT_TAGGERS
from fixtures.processes import recurra
from fixtures.results import finals
from fixtures.stubs import connect
from fixtures.text import TEXT, entity_text
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, Local
from recurra.client import FLUSH, Client, Span, Token, errors
from recurra.kinds.entities import find_entities
from recurra.runtime.device import Device
from recurra.tasks.tag import character_features, data, scheme, scores
from recurra.tasks.tag.constraints import Constraints
from recurra.tasks.tag.recipe import TagRecipe
from recurra.tasks.tag.segmenter import LONGEST_WORD
from recurra.v1 import inference_pb2 as pb

CONLLU = """\
# newpar
# text = I can't  go.
1	I	_	PRON	_	_	_	_	_	_
2-3	can't	_	_	_	_	_	_	_	_
2	ca	_	AUX	_	_	_	_	_	_
3	n't	_	PART	_	_	_	_	_	_
4	go	_	VERB	_	_	_	_	_	_
5	.	_	PUNCT	_	_	_	_	_	_

# text = du thé
1-2	du	_	_	_	_	_	_	_	_
1	de	_	ADP	_	_	_	_	_	_
2	le	_	DET	_	_	_	_	_	_
3	thé	_	NOUN	_	_	_	_	_	_

# text = not these words
1	other	_	ADJ	_	_	_	_	_	_
"""
ODD = ["dog", "a", " ", "  ", "\n", "\r\n", ".", "好", "e\u0301", "👩\u200d🚀", "\u200b", "x" * 300]
TEXTS = st.lists(st.sampled_from(ODD), max_size=25).map("".join)


@pytest.fixture
def read(tmp_path):
    def reader(text, **recipe):
        (tmp_path / "file").write_text(text, "utf-8")
        return data.read_examples(str(tmp_path / "file"), TagRecipe(**recipe))

    return reader


@pytest.fixture(scope="module")
def local(store):
    return Local(store.root, int8=False)


def test_raw_scores_can_be_checked_on_paper(read):
    texts, wanted = scores.paragraphs(read(CONLLU))
    assert texts == ["I can't  go. du thé"]
    assert [token[1:3] for token in wanted[0]][1:] == [
        (2, 4), (4, 7), (9, 11), (11, 12), (13, 15), (13, 15), (16, 19),
    ]  # fmt: skip
    parts = [("I", 0, "PRON"), ("can't", 2, "AUX"), ("go", 9, "NOUN"), (".", 11, "PUNCT")]
    parts += [("du", 13, "ADP"), ("thé", 16, "NOUN")]
    got = [Token(word, at, at + len(word), label, 1, at in (0, 13)) for word, at, label in parts]
    assert scores.raw_scores([got], wanted, False) == pytest.approx(
        {"word_f1": 100 * 2 * 4 / (6 + 8), "sentence_f1": 100, "raw_accuracy": 100 * 2 * 3 / 14}
    )


@pytest.mark.parametrize("name", RAW_TEXT_TAGGERS)
@given(text=TEXTS, size=st.sampled_from([1, 2, 7, 400]))
def test_words_cover_the_text_and_keep_graphemes_whole_in_any_chunks(local, name, text, size):
    tokens = local.predict(name, text).tokens
    assert [text[token.start : token.end] for token in tokens] == [token.text for token in tokens]
    assert "".join(token.text for token in tokens) == "".join(text.replace("\u200b", " ").split())
    for token in tokens:
        assert len(token.text) <= LONGEST_WORD and token.text[0] not in "\u0301\u200d🚀"
    for before, token in itertools.pairwise(tokens):
        assert token.boundary or "\n" not in text[before.end : token.start]
    size = max(size, len(text) // 60)
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    assert finals(local.stream(name, pieces, finals_only=True)) == tokens


def test_a_word_that_never_ends_is_cut_at_the_same_places(local):
    text = "a" + "\u0301" * 1200
    tokens = local.predict("entities-bidirectional", text).tokens
    assert [len(token.text) for token in tokens] == [500, 500, 201]
    assert (
        finals(local.stream("entities-bidirectional", [text[:500], text[500:505], text[505:]]))
        == tokens
    )


@pytest.mark.parametrize("name", RAW_TEXT_TAGGERS)
def test_the_served_segmenter_is_the_trained_one(local, trainables, name):
    segmenter, line = trainables[name]._segmenter, TEXT.split("\n")[0]
    ids = segmenter.codec.ids(character_features.code_points(line + " " * 9))
    at = np.flatnonzero(ids > character_features.GAP)
    x = torch.tensor(segmenter.codec.features(ids, at))[:, None]
    labels = segmenter.network.head(segmenter._outputs(x))[:, 0].argmax(-1).numpy()
    starts = at[(labels > 0) | (ids[at - 1] == character_features.GAP)].tolist()
    assert [token.start for token in local.predict(name, line).tokens] == starts
    assert len(line.split()) < len(starts) < len(at)


@pytest.mark.parametrize("name", RAW_TEXT_TAGGERS)
def test_pretokenised_words_and_flushes_end_the_open_word(local, name):
    tokens = finals(local.stream(name, ["do", "", "g", ["ready made"], "a ", FLUSH, [], "a"]))
    assert [token[:2] for token in tokens[-3:]] == [("ready made", 3), ("a", 14), ("a", 16)]
    assert (tokens[-4].end, tokens[-3].boundary, tokens[-1].boundary) == (3, 0, 1)


@pytest.mark.parametrize("name", RAW_TEXT_TAGGERS)
@given(text=TEXTS)
def test_labels_are_always_valid_and_each_update_has_whole_entities(local, name, text):
    updates = list(local.stream(name, [*TEXT, text]))
    labels, prefixes = [t.label for t in finals(updates)], RAW_TEXT_TAGGERS[name]["prefixes"]
    renamed = dict(zip("BIESO", f"{prefixes}O", strict=True))
    assert labels == [renamed[one[0]] + one[1:] for one in scheme.as_bioes(labels)]
    spans = [span for update in updates for span in update.spans]
    assert spans == local.predict(name, TEXT + text).spans != []
    opening = {token.start for token in finals(updates) if token.boundary}
    assert not any(span.start < at < span.end for span in spans for at in opening)


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(1, 4), min_size=1, max_size=3))
def test_constrained_decoding_finds_the_best_valid_sequence(seed, lengths):
    names = sorted(scheme.all_bioes(["B-X"]))
    logits = np.random.default_rng(seed).normal(size=(sum(lengths), 5)).astype(np.float32)
    best, shares = logits.argmax(1), torch.tensor(logits).softmax(1).numpy()
    found = shares.max(1)
    Constraints(names).repair(logits, best, found, lengths)
    wanted = []
    for part in np.split(logits, np.cumsum(lengths)[:-1]):
        paths = [
            path
            for path in itertools.product(range(5), repeat=len(part))
            if scheme.as_bioes([names[i] for i in path]) == [names[i] for i in path]
        ]
        wanted += max(paths, key=lambda path: part[range(len(part)), path].sum())
    assert best.tolist() == wanted
    assert found == pytest.approx(shares[range(len(best)), best])


def rows(labels):
    return "".join(f"w\t{label}\n" for label in labels.split())


@pytest.mark.parametrize(
    "labels, prefixes",
    [
        ("B-A I-A B-A O B-B", "BIIB"),
        ("I-A I-A B-A O I-B", "BIIB"),  # IOB1, as CoNLL 2003 has it
        ("b-A i-A B-A o B-B", "BIIB"),
        ("B-A E-A S-A O S-B", "BIES"),
        ("B-A L-A U-A O U-B", "BILU"),
    ],
)
def test_every_scheme_gives_the_same_entities(read, labels, prefixes):
    (sentence,) = read(rows(labels))
    assert find_entities(sentence.labels) == [(0, 2, "A"), (2, 3, "A"), (4, 5, "B")]
    assert scheme.find_prefixes(sentence.labels) == prefixes


@pytest.mark.parametrize(
    "labels, message",
    [
        ("S-A B-A O", "file:3: invalid tag sequence: B-A is never ended"),
        ("O S-A B-A", "file:3: invalid tag sequence: B-A is never ended"),
        ("O E-A", "file:2: invalid tag sequence: E-A after O"),
        ("B-A E-B O", "file:2: invalid tag sequence: E-B after B-A"),
        ("B-A I-A O B_A", "file:4: 'B_A' is neither O nor an entity's label"),
    ],
)
def test_an_ambiguous_sequence_is_refused_with_its_line(read, labels, message):
    with pytest.raises(errors.BadInput, match=message):
        read(rows(labels))
    assert read(rows(labels), entities=False)[0].labels == labels.split()


def test_entity_f1_can_be_checked_on_paper():
    got, wanted = [["B-A", "I-A", "B-B"], ["B-A"]], [["B-A", "I-A", "O"], ["O"]]
    assert list(scores.entity_scores(got, wanted).values()) == pytest.approx([50, 100 / 3, 100])


def test_every_call_carries_the_spans(server, store):
    stub, config = connect(server), {"model": "entities-lookahead"}
    with Client(server.address) as client:
        wanted = client.predict("entities-lookahead", TEXT).spans
    many = pb.MultiplexRequest(
        open=[{"config": config, "streams": [1]}],
        streams=[1],
        kinds=[1],
        lengths=[1],
        strings=[TEXT],
    )
    one = pb.StreamTextRequest(config=config, text=TEXT)
    for spans in (
        stub.Predict(pb.PredictRequest(**config, inputs=[{"text": TEXT}])).results[0].spans,
        [span for response in stub.StreamText(iter([one])) for span in response.spans],
        [span for response in stub.Multiplex(iter([many])) for span in response.spans.spans],
    ):
        assert [Span(s.text, s.start, s.end, s.label, s.score) for s in spans] == wanted != []
    assert Catalog(store, Device(), LIMITS).get("entities-lookahead").info.labels[-2:] == [
        "U-WHAT",
        "U-WHO",
    ]


def test_a_script_with_no_spaces_is_learned_from_the_command_line(tmp_path):
    for name, seed in ("train", 0), ("test", 1):
        (tmp_path / name).write_text(entity_text(200, seed, gap=""))
    store = "--models", tmp_path / "models"
    sets = ["--set=hidden=24", "--set=epochs=8", "--set=layers=1", "--set=learning_rate=0.02"]
    recurra("train", "tag", "--train", tmp_path / "train", "--name", "m", *sets, *store)
    report = json.loads(recurra("eval", "m", tmp_path / "test", "--json", *store).stdout)
    assert min(report[key] for key in ("f1", "word_f1", "sentence_f1", "raw_f1")) > 97
    answer = recurra("predict", "m", "--json", *store, stdin="theolddogaskedacat.").stdout
    assert [(s["text"], s["start"], s["end"], s["label"]) for s in json.loads(answer)["spans"]] == [
        ("olddog", 3, 9, "WHO"),
        ("cat", 15, 18, "WHAT"),
    ]
