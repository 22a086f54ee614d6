"""The translate task: its files and scores, and each way of calling it."""

import json

import grpc
import pytest

from fixtures.processes import recurra
from fixtures.results import finals, join_passages
from fixtures.text import TEXT, pairs
from recurra.catalog.local import Local
from recurra.client import FLUSH, AsyncClient, Client, Decoding, errors
from recurra.metrics.bleu import translation_scores
from recurra.tasks.translate import data
from recurra.tasks.translate.recipe import TranslateRecipe
from recurra.text import sentences
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from recurra.wire.results.passages import CODEC as PASSAGE_CODEC

TSV = 'Hi.\t嗨。\tcredit\n"Go," I said.\t“走”\tcredit\n"Yes."\t是\tcredit\n'
EXPECTED = [("Hi.", "嗨。"), ('"Go," I said.', "“走”"), ('"Yes."', "是")]


@pytest.fixture
def read(tmp_path):
    def reader(*texts, training=True, **recipe):
        paths = [tmp_path / f"side{number}" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
        return data.read_examples(
            ",".join(map(str, paths)), TranslateRecipe(**recipe), training=training
        )

    return reader


@pytest.mark.parametrize(
    "text",
    [
        TSV,
        "\ufeff" + TSV.replace("\n", "\r\n\r\n"),
        TSV.replace("\tcredit", "") + "\t\n",
        "My pairs\n\nSource\tTarget\tNote\n" + TSV,
        "en\tzh\n" + TSV,
        TSV.replace('"Go," I said.', '"""Go,"" I said."'),
        'source,target\nHi.,嗨。\n"""Go,"" I said.",“走”\n"""Yes.""",是\n',
        'EN;ZH\nHi.;嗨。\n;\n"""Go,"" I said.";“走”\n"""Yes.""";是\n',
        "".join(json.dumps({"tgt": b, "src": a}) + "\n" for a, b in EXPECTED),
    ],
)
def test_tables_as_people_save_them(read, text):
    assert read(text) == EXPECTED


def test_a_file_with_every_cell_quoted(read):
    assert read('"Hi."\t"嗨。"\n"a ""b"""\t"c"\n') == [("Hi.", "嗨。"), ('a "b"', "c")]


def test_aligned_files_and_other_columns(read):
    assert read("a\n\nc\nd\n\n\n", "A\n\n\nD") == [("a", "A"), ("d", "D")]
    assert read("a\nc\n", "A\n\n", training=False) == [("a", "A"), ("c", "")]
    assert read(TSV, source_column=2, target_column=1)[0] == ("嗨。", "Hi.")
    assert read("id\ttarget\tsource\n7\tA\ta\n") == [("a", "A")]
    with pytest.raises(errors.BadInput, match=r"side0 has 3 lines and .*side1 has 2"):
        read("a\nb\nc\n", "A\nB\n")
    with pytest.raises(errors.BadInput, match="side0:2: expected 2 columns, found 1"):
        read("a\tA\nb,B\nc\tC\n")
    with pytest.raises(errors.BadInput, match="one column; give two aligned files"):
        read("a\nb, c\nd\n")


def test_scores_use_the_tokeniser_of_the_language():
    chinese = translation_scores(["我们喜欢他的狗。"], ["我们喜欢他的猫。"])
    assert "tok:zh" in chinese["bleu_signature"]
    assert chinese["bleu"] == pytest.approx(100 * (7 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    german = translation_scores(["Ein Hund rennt hier."], ["Ein Hund rennt hier."])
    assert (german["bleu"], german["chrf"]) == pytest.approx((100, 100))
    assert "case:mixed" in german["bleu_signature"]


def test_sentences_keep_their_place_and_line_breaks():
    reading, found = sentences.read(
        sentences.SplitterState(), ["\n Hi  there. B", "ye\n\n", ["a", "b"], FLUSH]
    )
    assert [one[:4] for one in found] == [
        ("Hi there.", 2, 12, 1),
        ("Bye", 13, 16, 0),
        ("a b", 18, 21, 2),
    ]
    assert reading.position == 22


def test_a_small_file_trains_a_translator_that_eval_and_predict_use(tmp_path):
    for name, rows in {"train": pairs(600), "test": pairs(30, seed=1)}.items():
        (tmp_path / name).write_text("".join(f"{a}\t{b}\n" for a, b in rows), "utf-8")
    models = ["--models", tmp_path / "models"]
    sizes = [
        "--set",
        "hidden=64",
        "--set",
        "embedding=64",
        "--set",
        "epochs=16",
        "--set",
        "dropout=0",
    ]
    recurra("train", "translate", "--train", tmp_path / "train", "--name", "m", *sizes, *models)
    report = json.loads(recurra("eval", "m", tmp_path / "test", "--json", *models).stdout)
    assert min(report["bleu"], report["chrf"]) > 85
    lines = "the dog asked a cat. a cat jumped the dog.\n\nevery nation walked a motion."
    assert recurra("predict", "m", *models, stdin=lines).stdout == (
        "eht god a tac deksa。 a tac eht god depmuj。\n\nyreve noitan a noitom deklaw。\n"
    )


async def test_every_interface_gives_the_same_translation(server, store):
    decoding = Decoding(beam=1, alternatives=1, max_tokens=15)
    expected = Local(store.root).predict("translator-lstm", TEXT, decoding=decoding)
    assert [TEXT[passage.start : passage.end][-5:] for passage in expected.passages] == [
        " cat.",
        "them!",
        " home",
    ]
    with Client(server.address) as client:
        assert client.predict("translator-lstm", TEXT, decoding=decoding) == expected
        updates = list(client.stream("translator-lstm", TEXT, decoding=decoding))
    assert join_passages(finals(updates)) == expected.passages
    assert len(finals(updates)) > len(expected.passages)  # text came before its sentence ended
    assert "".join(update.text for update in updates) == expected.text
    async with AsyncClient(server.address) as client:
        stream = await client.open("translator-lstm", decoding=decoding)
        await stream.send(TEXT + "\n")
        updates = []
        while stream.pending:
            updates.append(await stream.receive())
        assert join_passages(finals(updates)) == expected.passages
    config = pb.StreamConfig(model="translator-lstm", decoding=decoding._asdict())
    requests = [pb.StreamTextRequest(config=config), *(pb.StreamTextRequest(text=c) for c in TEXT)]
    responses = InferenceStub(grpc.insecure_channel(server.address)).StreamText(iter(requests))
    assert (
        join_passages(p for r in responses for p in PASSAGE_CODEC.read(r.passages))
        == expected.passages
    )


@pytest.mark.parametrize(
    "model, decoding, code, message",
    [
        ("translator-lstm", {"beam": 17}, "OUT_OF_RANGE", "beam is 17; the limit is 16"),
        ("translator-lstm", {"max_tokens": 1025}, "OUT_OF_RANGE", "the limit is 1024"),
        ("translator-lstm", {"beam": 2, "alternatives": 3}, "INVALID_ARGUMENT", "cannot give 3"),
        ("bilstm-tagger", {"beam": 2}, "INVALID_ARGUMENT", "takes no beam"),
    ],
)
def test_bad_settings_are_refused(server, model, decoding, code, message):
    request = pb.PredictRequest(model=model, inputs=[{"text": "a"}], decoding=decoding)
    with pytest.raises(grpc.RpcError, match=f"(?s){code}.*{message}"):
        InferenceStub(grpc.insecure_channel(server.address)).Predict(request)
    with Client(server.address) as client, pytest.raises(errors.RecurraError, match=message):
        client.open(model, decoding=Decoding(**decoding))


def test_the_command_line_keeps_lines_in_step_and_flags_cuts(server):
    text, options = (
        "a dog\n\n" + "dog " * 100 + "\nthe end\n",
        ["translator-lstm", "--server", server.address],
    )
    options += ["--max-tokens", 1]
    done = recurra("predict", *options, stdin=text)
    assert done.stdout.count("\n") == 4
    assert "input 3: a long sentence was translated in parts" in done.stderr
    assert "input 4: the output reached its limit" in done.stderr
    assert recurra("stream", *options, stdin=text).stdout == done.stdout
    printed = recurra("predict", *options, "--json", "--alternatives", 7, stdin=text).stdout
    first, empty, *_ = map(json.loads, printed.split("\n")[:-1])
    assert (first["score"] < 0, len(first["passages"][0]["alternatives"])) == (True, 7)
    assert (empty["text"], empty["score"]) == ("", None)
    streamed = recurra("stream", *options, "--json", stdin="a dog").stdout
    assert json.loads(streamed)["final"] is True
