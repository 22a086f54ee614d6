"""The tag task's training data: column files and CoNLL-U."""

import gzip
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from fixtures.text import CONLLU
from recurra.core.errors import BadInput
from recurra.io.files import read_as_it_comes
from recurra.tasks.tag.data import read_examples
from recurra.tasks.tag.recipe import TagRecipe

EXPECTED = [(["I", "said", '"', "#"], ["A", "B", "C", "D"]), (["né", ","], ["A", "C"])]
CLEAN = 'I\tA\nsaid\tB\n"\tC\n#\tD\n\nné\tA\n,\tC\n'
CSV = 'I,A\nsaid,B\n"""",C\n#,D\n,\nné,A\n",",C\n'


@pytest.fixture
def read(tmp_path):
    def reader(content, name="data [1].txt", **recipe):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [one[:2] for one in read_examples(str(tmp_path / name), TagRecipe(**recipe))]

    return reader


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\t", " "),
        CLEAN.replace("\t", "   "),
        CLEAN.replace("\t", " \t "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\t\n"),
        CLEAN.replace('"', '""""'),
        CLEAN.replace("\t", " NN "),
        "\ufeff" + CLEAN.rstrip(),
        "\n\n" + CLEAN.replace("\n\n", "\n\n \n\n") + "\n\n",
        "# sent_id = 1\n-DOCSTART- -X- O\n\n" + CLEAN,
        "Token\tTAG\n" + CLEAN,
        "My labelled words\n\nword\tlabel\n" + CLEAN,
        CSV,
        "sep=,\nword,label\n" + CSV,
        CSV.replace(",", ";").replace('";"', ","),
        '1\tI\tA\t-\n2\tsaid\tB\t-\n3\t"\tC\t-\n4\t#\tD\t-\n\n# text = né,\n1\tné\tA\t-\n2\t,\tC\t-\n',
        'Sentence #,Tag,Word\ns1,A,I\n,B,said\n,C,""""\n,D,#\ns2,A,né\n,C,","\n',
    ],
)
def test_column_files_as_people_save_them(read, text):
    assert read(text) == EXPECTED


@pytest.mark.parametrize("encoding", ["latin-1", "UTF-16", "gb18030", "utf8"])
def test_another_encoding_is_an_option(read, encoding):
    assert read(CLEAN.encode(encoding), encoding=encoding) == EXPECTED


def test_a_word_may_be_any_run_of_quotes(read):
    assert read('"""\tA\n"a\tB\n') == [(['"""', '"a'], ["A", "B"])]


def test_training_cuts_long_sentences_and_reads_helper_columns(tmp_path):
    (tmp_path / "a").write_text("a X P\nb Y Q\nc Z R\n")
    recipe = TagRecipe(helper_columns="2", max_sentence_tokens=2)
    assert read_examples(str(tmp_path / "a"), recipe, training=True) == [
        (["a", "b"], ["P", "Q"], (["X", "Y"],), None),
        (["c"], ["R"], (["Z"],), None),
    ]


def test_columns_by_number_or_name(read):
    assert read("a X P\nb Y Q\n", label_column="2") == [(["a", "b"], ["X", "Y"])]
    assert read("mot,genre\na,X\n", word_column="Mot", label_column="genre") == [(["a"], ["X"])]
    assert read(CONLLU, label_column="XPOS")[0][1] == ["PRP", "MD", "RB"]


@pytest.mark.parametrize(
    "text",
    [
        CONLLU,
        CONLLU.replace("\n", "\r\n"),
        CONLLU.replace("\n", "\n\n"),
        CONLLU.replace("\n\n", "\n"),
    ],
)
def test_conllu_words_leave_out_ranges_and_empty_nodes(read, text):
    assert read(text) == [(["I", "ca", "n't"], ["PRON", "AUX", "PART"]), (["New York"], ["PROPN"])]


@pytest.mark.parametrize(
    "content, recipe, message",
    [
        (CLEAN.replace("said\tB", "said"), {}, r"\.txt:2: expected 2 columns"),
        (CLEAN.replace("said\tB", "said\tB\tC"), {}, r"\.txt:2: expected 2 columns"),
        (CLEAN.replace("said", ""), {}, r"\.txt:2: expected 2 columns"),
        ("just\nwords\n", {}, r"\.txt:1: expected 2 columns"),
        (CONLLU.replace("\tMD", ""), {}, r"\.txt:4: .* 10 tab-separated columns, not 9"),
        (CONLLU.replace("3\tn't", "x\tn't"), {}, r"\.txt:6: 'x' is not a CoNLL-U id"),
        (CONLLU.replace("3\tn't", "5\tn't"), {}, r"\.txt:6: word id 5 where 3 is due"),
        (CONLLU.replace("AUX", "_"), {}, r"\.txt:4: the word has no upos"),
        (CLEAN.encode("latin-1"), {}, r"\.txt:6: not UTF-8"),
        (CLEAN.encode("utf-16"), {}, r"\.txt:1: not UTF-8; .* --encoding"),
        (CLEAN.encode(), {"encoding": "utf-16"}, r"\.txt:1: not UTF-16"),
        (CLEAN, {"encoding": "rot13"}, "unknown encoding 'rot13'"),
        ("\n\n", {}, "no labelled words"),
        (CLEAN, {"label_column": "3"}, "no column '3'; its columns are: 1 to 2"),
        (CONLLU, {"label_column": "ner"}, "its columns are: id, form"),
    ],
)
def test_a_fault_is_reported_with_file_and_line(read, content, recipe, message):
    with pytest.raises(BadInput, match=message):
        read(content, **recipe)


def test_gzip_and_urls(read, tmp_path):
    packed = gzip.compress(CLEAN.encode())
    assert read(packed, "data.gz") == EXPECTED
    with pytest.raises(BadInput, match=r"cannot read .*cut\.gz"):
        read(packed[:-12], "cut.gz")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        base = f"http://127.0.0.1:{web.server_port}"
        assert read_examples(f"{base}/data.gz", TagRecipe())[1][:2] == EXPECTED[1]
        (tmp_path / "data.txt").write_text(CLEAN, "utf-8")
        assert read_examples(f"{base}/data.txt", TagRecipe())[1][:2] == EXPECTED[1]
        assert "".join(read_as_it_comes(f"{base}/data.txt")) == CLEAN
        with pytest.raises(BadInput, match=r"cannot read http.*missing\.txt"):
            read_examples(f"{base}/missing.txt", TagRecipe())
        web.shutdown()
