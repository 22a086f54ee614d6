"""Every row of `docs/limits.md` has the code's value, and a test of what happens past it."""

import inspect
import random
import re
from contextlib import closing

import grpc
import numpy as np
import pytest

from recurra import tasks
from recurra.catalog.local import Local
from recurra.cli import trainer
from recurra.client import Audio, AudioFormat, Boundary, Client, Decoding, Tensors, errors
from recurra.core import audio, limits, tensors
from recurra.core.limits import Limits
from recurra.core.recording import Allowance
from recurra.engine import snapshot, streams
from recurra.export.outside import reading
from recurra.tasks import series, text_recipe
from recurra.tasks.classify import data as classify_data
from recurra.tasks.classify import training as classify
from recurra.tasks.forecast import recipe as forecast
from recurra.tasks.generate import lines
from recurra.tasks.graph import features
from recurra.tasks.graph import training as graph
from recurra.tasks.tag import segmenter
from recurra.tasks.transcribe import search
from recurra.tasks.tree import training as tree
from recurra.training.service import queue, runner, uploads
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub
from support import ROOT, Server

MODELS = ROOT / "tests/formats/1"
ROWS = dict(
    re.findall(r"^\| (.+?) \| ([\d,]*\d)", (ROOT / "docs/limits.md").read_text(), re.MULTILINE)
)


class Rig:
    """Each method takes a size, and is refused if that is past its limit."""

    def __init__(self, address, folder, patch):
        self.address, self.folder, self.patch, self.local = address, folder, patch, Local(MODELS)

    def ask(self, method, request):
        with grpc.insecure_channel(self.address) as channel:
            try:
                answer = getattr(InferenceStub(channel), method)(request)
                return answer if method == "Predict" else list(answer)
            except grpc.RpcError as error:
                assert error.code().name in ("RESOURCE_EXHAUSTED", "OUT_OF_RANGE")
                raise errors.TooLarge(error.details()) from None

    def request_bytes(self, size):
        request = pb.PredictRequest(model="tag-step")
        request.MergeFromString(
            b"\x7a"
            + bytes(
                [0x80 | (n := size - 15) & 127, 0x80 | n >> 7 & 127, 0x80 | n >> 14 & 127, n >> 21]
            )
            + bytes(n)
        )
        assert request.ByteSize() == size
        self.ask("Predict", request)

    def entries(self, size):
        columns = {
            "streams": [1] * size,
            "kinds": [pb.CHUNK_KIND_CANCEL] * size,
            "lengths": [0] * size,
        }
        self.ask("Multiplex", iter([pb.MultiplexRequest(**columns)]))

    def with_(self, name, **decoding):
        self.local.predict(
            name, Audio(b"") if name.startswith("transcribe") else "", decoding=Decoding(**decoding)
        )

    def rows(self, name, count):
        self.local.predict(name, {"values": np.zeros((count, 3))})

    def prepare(self, task, text, **values):
        (path := self.folder / "file").write_text(text)
        data, side = tasks.data_side(task), tasks.training_side(task)
        recipe = data.RECIPE(**values)
        examples = data.read_examples(str(path), recipe)
        if hasattr(side, "settle"):
            recipe, examples, _ = side.settle(recipe, examples, examples)
        side.prepare(recipe, examples, examples, None)

    def graphs(self, classes, width):
        text = '{"graph": {"y": %d}, "nodes": [{"id": 0, "x": %s}], "edges": []}\n'
        self.prepare("graph", "".join(text % (n, [0] * (width - 1)) for n in range(classes)))

    def jobs(self, size):
        plan = queue.Plan(upload="", train="", dev="", recipe={}, base="", promote=True, key="")
        with closing(queue.Queue(":memory:")) as jobs:
            for _ in range(size):
                jobs.add("tag", "m", plan)

    def vectors(self, width):
        (path := self.folder / "vectors").write_text("a" + " 0.5" * width)
        text_recipe.TextRecipe(vectors=str(path)).settled()

    def lowered(self, module, name, size, work):
        """For a limit too large to reach here, which is made 10."""
        over = size - getattr(module, name)
        with self.patch.context() as patch:
            patch.setattr(module, name, 10)
            work(10 + over)

    def upload(self, size):
        draft, folder = uploads.Draft(self.folder, 100), random.random()
        for number in range(size):
            draft.add(f"{folder}/{number}", b"")
        draft.close()

    def file_of(self, size):
        (path := self.folder / "bytes").write_bytes(bytes(size))
        return str(path)


def default(task, key):
    return getattr(tasks.data_side(task).RECIPE(), key)


LOUD, HEARS = AudioFormat(384_000, channels=64), "transcribe-step"
# Each row's value, and either a function of a size, or the name of the test that has it.
CHECKS = {
    "Open streams": (Limits.max_streams, "test_a_cap_of_two_admits_two_of_each_wave"),
    "Open calls": (Limits.max_calls, "test_limits_refuse_at_once_and_ending_frees_everything"),
    "`Predict` inputs in progress": (Limits.max_predict_inputs, "test_a_predict_past_the_cap_is_refused_and_leaves_room"),
    "Seconds that a stream, or a call with none, is quiet": (Limits.idle_timeout_s, "test_only_idle_streams_expire"),
    "Seconds that a resumable call lasts": (Limits.max_call_age_s, "test_an_old_call_moves_to_a_new_connection_unnoticed"),
    "Bytes of a request": (limits.MAX_MESSAGE_BYTES, Rig.request_bytes),
    "Inputs of one `Predict`": (limits.MAX_PREDICT_INPUTS, lambda r, n: r.ask("Predict", pb.PredictRequest(model="tag-step", inputs=[{"text": "a"}] * n))),
    "Opens and chunks of one `Multiplex` message": (limits.MAX_MESSAGE_ENTRIES, Rig.entries),
    "A multiplexed stream's unanswered cost (its credit)": (limits.STREAM_CREDIT, "test_a_multiplexed_fault_ends_only_its_stream"),
    "A call's unanswered cost": (streams._MAX_UNANSWERED, "test_a_client_that_never_reads_is_slowed"),
    "Bytes of a checkpoint": (limits.MAX_CHECKPOINT_BYTES, "test_a_checkpoint_or_model_too_large_is_refused_before_it_is_parsed"),
    "Code points of a ready word, or of a leaf": (limits.MAX_WORD_CHARS, lambda r, n: r.local.predict("tag-step", ["a" * n])),
    "Code points of a word that a tagger splits off": (segmenter.LONGEST_WORD, "test_text_with_no_spaces_is_split_and_none_is_lost"),
    "Words of a bidirectional tagger's sentence": (default("tag", "max_sentence_tokens"), "test_a_long_sentence_is_split_and_flagged"),
    "Pieces of a sentence to translate": (default("translate", "max_sentence_pieces"), "test_a_long_sentence_is_split_and_flagged"),
    "Code points of a line to score": (lines.LONGEST, "test_a_long_line_is_scored_in_parts_and_flagged"),
    "`beam`, and `alternatives`": (limits.MAX_BEAM, lambda r, n: r.with_("translate", beam=n)),
    "`max_tokens` of a translation or caption": (limits.MAX_SENTENCE_TOKENS, lambda r, n: r.with_("translate", max_tokens=n)),
    "`max_tokens` after a prompt": (limits.MAX_OUTPUT_TOKENS, lambda r, n: r.with_("generate", max_tokens=n)),
    "`temperature`": (limits.MAX_TEMPERATURE, lambda r, n: r.with_("generate", temperature=n)),
    "`stop` strings": (limits.MAX_STOPS, lambda r, n: r.with_("generate", stop=["a"] * n)),
    "Seconds of the recordings of one `Predict`": (limits.MAX_RECORDING_S, lambda _, n: Allowance().spend(8000 * n, AudioFormat(8000))),
    "Samples of those, in all channels": (limits.MAX_RECORDING_SAMPLES, lambda _, n: Allowance().spend(n / 64, LOUD)),
    "Bytes of a recording's file": (limits.MAX_RECORDING_BYTES, lambda r, n: r.lowered(audio, "MAX_RECORDING_BYTES", n, lambda m: Audio.read(r.file_of(m)))),
    "Samples a second": (limits.MAX_SAMPLE_RATE, lambda r, n: r.local.predict(HEARS, Audio(b"", AudioFormat(n)))),
    "Channels": (limits.MAX_CHANNELS, lambda r, n: r.local.predict(HEARS, Audio(b"", AudioFormat(8000, channels=n)))),
    "Steps of 40 ms in an utterance": (search.MAX_UTTERANCE_STEPS, "test_a_pause_ends_an_utterance_and_so_does_the_limit"),
    "`phrases`": (limits.MAX_PHRASES, lambda r, n: r.with_(HEARS, phrases=["do"] * n)),
    "Words of `vocabulary`": (limits.MAX_VOCABULARY_WORDS, lambda r, n: r.with_(HEARS, vocabulary=["do"] * n)),
    "Code points of a phrase, word or stop string": (limits.MAX_PHRASE_CHARS, lambda r, n: r.with_("generate", stop=["a" * n])),
    "Code points of all the phrases, or all the words": (limits.MAX_LIST_CHARS, lambda r, n: Decoding(vocabulary=["o" * 50] * 1999 + ["o" * (n - 99_950)]).checked()),
    "`boost`": (limits.MAX_BOOST, lambda r, n: r.with_(HEARS, phrases=["do"], boost=n)),
    "Bytes of a chunk of tensors": (limits.MAX_TENSORS_BYTES, "test_every_call_takes_tensors_up_to_the_limit"),
    "Tensors in a chunk": (tensors._MAX_TENSORS, lambda _, n: tensors.size_of(Tensors.of(dict.fromkeys(map(str, range(n)), b"a")).layout)),
    "Bytes of the forecasts that answer one chunk": (limits.MAX_ANSWERS_BYTES, "test_a_chunk_whose_forecasts_would_be_huge_is_refused"),
    "Rows of a chunk to classify": (limits.MAX_CLASSIFIED_ROWS, lambda r, n: r.rows("classify_series", n)),
    "Code points of a tree": (limits.MAX_TREE_CHARS, lambda r, n: r.local.predict("tree", "a".ljust(n))),
    "Nodes of a tree": (limits.MAX_TREE_NODES, lambda r, n: r.local.predict("tree", f"(S{' a' * (n - 1)})")),
    "Depth of a tree": (limits.MAX_TREE_DEPTH, lambda r, n: r.local.predict("tree", "(S " * n + "a b" + ")" * n)),
    "Code points of a graph": (limits.MAX_GRAPH_CHARS, "test_bad_input_gets_a_clear_error"),
    "Nodes of a graph": (limits.MAX_GRAPH_NODES, "test_bad_input_gets_a_clear_error"),
    "Edges of a graph": (limits.MAX_GRAPH_EDGES, "test_bad_input_gets_a_clear_error"),
    "Bytes of an image": (limits.MAX_IMAGE_BYTES, "test_a_bad_image_gets_a_clear_error"),
    "Pixels of an image": (limits.MAX_IMAGE_PIXELS, "test_a_bad_image_gets_a_clear_error"),
    "Size of all of these that one model holds unanswered": (limits.MAX_UNANSWERED_SIZE, "test_a_model_holds_only_so_much_unfinished_input"),
    "Gigabytes of an upload": (inspect.signature(trainer.command).parameters["max_upload_gb"].default, "test_a_bad_upload_leaves_nothing"),
    "Files of an upload": (uploads._MOST_FILES, lambda r, n: r.lowered(uploads, "_MOST_FILES", n, r.upload)),
    "Unfinished jobs": (queue._MOST_WAITING, lambda r, n: r.lowered(queue, "_MOST_WAITING", n, r.jobs)),
    "Deaths of one job's process": (runner._MOST_CRASHES, "test_a_job_that_keeps_dying_fails"),
    "Classes of a classifier": (classify._MAX_CLASSES, lambda _, n: classify.Classifying(None, list(map(str, range(n))) * 2)),
    "Code points of a class's name": (classify_data._MAX_LABEL_CHARS, lambda r, n: r.prepare("classify", f"text,label\na,b\nc,{'d' * n}")),
    "Labels of trees": (tree._MOST_LABELS, lambda r, n: r.prepare("tree", "\n".join(f"({label} a)" for label in range(n)))),
    "Classes of graphs or nodes": (graph._MOST_CLASSES, lambda r, n: r.graphs(n, 2)),
    "Features of a node or edge": (features._MOST_NUMBERS, lambda r, n: r.graphs(2, n)),
    "Columns of a series": (series._MOST_COLUMNS, lambda r, n: r.prepare("forecast", "".join(",".join([str(row)] * n) + "\n" for row in range(4)))),
    "Sensitivities of a model that adapts": (forecast.MOST_SENSITIVITIES, "test_a_model_too_wide_to_adapt_is_refused"),
    "Width of word vectors": (text_recipe._WIDEST, Rig.vectors),
    "Bytes of an imported model": (reading._MAX_BYTES, "test_a_checkpoint_or_model_too_large_is_refused_before_it_is_parsed"),
}  # fmt: skip


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Server(MODELS, "--max-predict-inputs", 1024) as server:
        yield Rig(server.address, tmp_path_factory.mktemp("limits"), pytest.MonkeyPatch)


def test_the_page_has_the_codes_values_and_names_tests_that_exist():
    assert {row: int(value.replace(",", "")) for row, value in ROWS.items()} == {
        row: value for row, (value, _) in CHECKS.items()
    }
    source = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    assert [
        name
        for _, name in CHECKS.values()
        if isinstance(name, str) and f"def {name}(" not in source
    ] == []
    assert not re.findall(
        r"\bMAX_\w+", " ".join(name for name in dir(limits) if f"limits.{name}" not in source)
    )


@pytest.mark.parametrize("row", [row for row, (_, check) in CHECKS.items() if callable(check)])
def test_the_limit_is_allowed_and_one_more_is_not(rig, row):
    value, check = CHECKS[row]
    check(rig, int(value))
    with pytest.raises((errors.BadInput, errors.TooLarge, errors.ServerFull)):
        check(rig, int(value) + 1)


def test_a_predict_past_the_cap_is_refused_and_leaves_room():
    with Server(MODELS, "--max-predict-inputs", 2) as server, Client(server.address) as client:
        with pytest.raises(errors.ServerFull, match="2 Predict inputs"):
            client.predict_many("tag-step", ["a"] * 3)
        assert len(client.predict_many("tag-step", ["a"] * 2)) == 2


def test_a_checkpoint_or_model_too_large_is_refused_before_it_is_parsed(rig, monkeypatch):
    with pytest.raises(errors.TooLarge):
        snapshot.version_in(bytes(limits.MAX_CHECKPOINT_BYTES + 1))
    monkeypatch.setattr(reading, "_MAX_BYTES", 10)
    with pytest.raises(errors.TooLarge):
        reading.read_model(rig.file_of(11))


@pytest.mark.parametrize("name", ["tag-raw", "tag-step", "tag-whole"])
def test_text_with_no_spaces_is_split_and_none_is_lost(rig, name):
    text = "a" * 100_000
    words = [token.text for token in rig.local.predict(name, text).tokens]
    assert ("".join(words), max(map(len, words)) <= segmenter.LONGEST_WORD) == (text, True)


@pytest.mark.parametrize("name", ["tag-whole", "translate"])
def test_a_long_sentence_is_split_and_flagged(rig, name):
    items = rig.local.predict(name, "the dog " * 200).items
    assert Boundary.FORCED in [item.boundary for item in items]


def test_a_chunk_whose_forecasts_would_be_huge_is_refused(rig, monkeypatch):
    monkeypatch.setattr("recurra.tasks.forecast.pipeline.MAX_ANSWERS_BYTES", 10 * 8 * 7)
    rig.rows("forecast", 10)
    with pytest.raises(errors.TooLarge, match="send them as `history`"):
        rig.rows("forecast", 11)


def test_a_model_too_wide_to_adapt_is_refused(rig):
    text = "y\n" + "1\n2\n" * 9
    rig.prepare("forecast", text, cell="rnn", adapt=True, hidden=39)
    with pytest.raises(errors.BadInput, match="the limit is 65,536"):
        rig.prepare("forecast", text, cell="rnn", adapt=True, hidden=40)
