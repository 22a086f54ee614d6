"""The classify task: its files, its pooling, and each way of calling it."""

import json

import numpy as np
import pytest
import torch

from fixtures.models import CLASSIFIERS
from fixtures.processes import recurra
from fixtures.results import finals
from fixtures.stubs import Duplex, connect
from fixtures.text import TEXT, labelled_texts
from recurra.catalog.local import Local
from recurra.client import FLUSH, Client, Decoding, errors
from recurra.tasks.classify import data
from recurra.tasks.classify.recipe import ClassifyRecipe
from recurra.tasks.classify.training import ClassifyTraining, _tokenise
from recurra.v1 import inference_pb2 as pb
from recurra.wire.results.verdicts import CODEC as VERDICT_CODEC

EXPECTED = [("Good, né", "yes"), ('a "b"; c', "no"), ("d", "yes"), ("e", "no")]
CSV = '"Good, né",yes\n"a ""b""; c",no\nd,yes\ne,no\n'
TSV = "".join(f"{text}\t{label}\n" for text, label in EXPECTED)
FASTTEXT = "".join(f"__label__{label} {text}\n" for text, label in EXPECTED)


@pytest.fixture
def read(tmp_path):
    def reader(text, **recipe):
        (tmp_path / "file").write_bytes(text.encode())
        return data.read_examples(str(tmp_path / "file"), ClassifyRecipe(**recipe))

    return reader


@pytest.mark.parametrize(
    "text",
    [
        "text,label\n" + CSV,
        "\ufeffMy reviews\r\n\r\nReview, SENTIMENT,\r\n,,\r\n" + CSV.replace("\n", ",\r\n\r\n"),
        'id;class;text\n1;yes;Good, né\n2;no;"a ""b""; c"\n3;YES;d\n4;no;e\n5;no;\n',
        CSV,
        "sep=,\n" + CSV,
        TSV,
        "sentence\tlabel\n" + TSV,
        "".join(f"{label}\t{text}\n" for text, label in EXPECTED),
        "".join(json.dumps({"label": b, "id": 1, "text": a}) + "\n\n" for a, b in EXPECTED),
        FASTTEXT,
        "Reviews\n" + "".join(f"{text}\t__label__{label}\n" for text, label in EXPECTED),
    ],
)
def test_files_as_people_save_them(read, text):
    assert read(text) == EXPECTED


def test_columns_by_name_or_number_and_texts_of_several_lines(read):
    assert read("frase,tipo\n" + CSV, text_column="Frase", label_column="tipo") == EXPECTED
    assert read("frase,tipo\n" + CSV, text_column="frase", label_column="2") == EXPECTED
    assert read("7,x,a\n8,y,b\n", text_column="3", label_column="2") == [("a", "x"), ("b", "y")]
    assert (
        read('label\ttext\n1\t"a\nb"\n') == read('{"text": "a\\nb", "label": 1}') == [("a\nb", "1")]
    )


@pytest.mark.parametrize(
    "text, recipe, message",
    [
        ("id,text\n1,a\n2,b\n", {}, "needs a header with the label column .* it starts 'id, text'"),
        ("frase,tipo\n" + CSV, {}, "needs a header with the text column"),
        ('{"text": "a"}', {}, "with the label column"),
        ("text,label\n" + CSV, {"label_column": "kind"}, "no column 'kind'; .*: text, label"),
        ("text,label\na,yes\nb,\n", {}, "file:3: expected a label"),
        ("text,label\na, b,yes\n", {}, "file:2: expected 2 columns, found 3"),
        ('text,label\n"a,yes\n', {}, "file:2: .*check the quotes"),
        ("text,label\n", {}, "no labelled texts"),
        (FASTTEXT + "__label__a __label__b c\n", {}, "file:5: expected one __label__, found 2"),
        (FASTTEXT + "bare\n", {}, "file:5: expected one __label__, found 0"),
        ('{"text": "a", "label": ["x", "y"]}', {}, "file:1: a text has one class"),
        ('{"text": "\\ud800", "label": "x"}', {}, "file:1: not one JSON object"),
        ('[{"text": "a", "label": "x"}]', {}, "save it as JSON Lines"),
    ],
)
def test_a_fault_is_named(read, text, recipe, message):
    with pytest.raises(errors.BadInput, match=message):
        read(text, **recipe)


def test_one_class_or_a_class_for_each_text_is_refused():
    for labels, message in ("x" * 20, "has the class 'x'"), (map(str, range(20)), "20 classes"):
        examples = [data.Example("a", label) for label in labels]
        with pytest.raises(errors.BadInput, match=message):
            ClassifyTraining(ClassifyRecipe(), examples, examples)


@pytest.fixture(scope="module")
def local(store):
    return Local(store.root, int8=False)


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_what_is_served_is_what_training_computes(local, trainables, name):
    trainable, texts = trainables[name], ["dog", "the old dog", TEXT, TEXT * 3]
    encoded = trainable.encoded(_tokenise([(text, "") for text in texts]))
    features, lengths, shares = encoded.batch(np.arange(len(texts)), torch.device("cpu"))
    wanted = (
        shares @ trainable.network.logits(trainable.network.embed(features), lengths)
    ).softmax(1)
    for result, row, text in zip(
        local.predict_many(name, texts), wanted.tolist(), texts, strict=True
    ):
        (verdict,) = result.verdicts
        assert verdict.probabilities == pytest.approx(
            dict(zip(["a", "every", "the"], row, strict=True)), abs=1e-5
        )
        assert verdict[:4] == (
            *max(verdict.probabilities.items(), key=lambda p: p[1]),
            0,
            len(text),
        )


@pytest.mark.parametrize("name", ["classifier-causal-max", "classifier-mean"])
def test_the_running_verdict_is_that_of_the_text_so_far(server, name):
    words = [f"{word} " for word in TEXT.split()]
    call = Duplex(connect(server).StreamText)
    call.ask(pb.StreamTextRequest(config={"model": name}))
    with Client(server.address) as client, client.open(name) as stream:
        for count, word in enumerate(words, 1):
            stream.send(word)
            wanted = client.predict(name, "".join(words[:count])).verdicts
            assert stream.receive() == ([], wanted)
            assert VERDICT_CODEC.read([call.ask(pb.StreamTextRequest(text=word)).running]) == wanted
        stream.flush()
        assert stream.receive() == (wanted, [])
    ended = call.ask(pb.StreamTextRequest(close=True))
    assert (VERDICT_CODEC.read(ended.verdicts), ended.HasField("running")) == (wanted, False)


@pytest.mark.parametrize("name", ["classifier-causal-mean", "classifier-last"])
def test_a_flush_starts_afresh_and_a_text_with_no_words_has_no_verdict(local, name):
    got = finals(local.stream(name, [FLUSH, " ", FLUSH, "old d", "og", FLUSH, ["old", "dog"]]))
    (fresh,) = local.predict(name, "old dog").verdicts
    assert got == [fresh._replace(start=1, end=8), fresh._replace(start=8, end=16)]
    assert local.predict(name, "\n").label is None
    with pytest.raises(errors.BadInput, match="takes no temperature"):
        local.predict(name, "a", decoding=Decoding(temperature=0))


def test_from_a_file_to_verdicts_on_the_command_line(tmp_path):
    for name, seed in ("train", 0), ("test", 1):
        lines = [f"{label};{text} é\n" for text, label in labelled_texts(150, seed)]
        (tmp_path / name).write_bytes("".join(lines).encode("latin-1"))
    store, latin = ("--models", tmp_path / "models"), ("--encoding", "latin-1")
    train = "train", "classify", "--train", tmp_path / "train", "--name", "m", "--set=hidden=16"
    assert "--encoding" in recurra(*train, *store, check=False).stderr
    recurra(*train, "--set=epochs=5", *store, *latin)
    assert "not UTF-8" in recurra("eval", "m", tmp_path / "test", *store, check=False).stderr
    report = json.loads(recurra("eval", "m", tmp_path / "test", "--json", *store, *latin).stdout)
    assert min(report["accuracy"], report["f1"]) > 85
    text = "every old dog barked\n\nevery cat asked"
    objects = list(
        map(json.loads, recurra("predict", "m", "--json", *store, stdin=text).stdout.splitlines())
    )
    assert [one["label"] for one in objects] == ["every", None, "every"]
    assert sum(objects[0]["probabilities"].values()) == pytest.approx(1, abs=1e-3)
    streamed = map(
        json.loads, recurra("stream", "m", "--json", *store, stdin=text).stdout.splitlines()
    )
    assert [one for one in streamed if one.pop("final")] == objects[::2]
