"""What the HTTP routes answer: the same as gRPC, and as their OpenAPI document says."""

import base64
import gzip
import json
import shutil

import numpy as np
import openai
import pytest
import tritonclient.grpc
import tritonclient.http as triton
from aiohttp import FormData
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from fixtures.audio import audio_file, tone_audio
from fixtures.environment import ROOT
from fixtures.http import fetch
from fixtures.images import image_bytes, picture
from fixtures.onnx_models import import_onnx_text, total_chunk
from fixtures.openapi import Api
from fixtures.processes import Server
from recurra import tasks
from recurra.audio.subtitles import srt, vtt
from recurra.catalog.catalog import Catalog
from recurra.client import Audio, AudioFormat, Client, Decoding, Image
from recurra.core.limits import Limits
from recurra.core.recording import Recording
from recurra.hosting.access import Access
from recurra.inference.driver import Driver
from recurra.inference.http.app import make_app
from recurra.inference.http.gate import Gate
from recurra.kinds.base import result_kind
from recurra.recipes.base import check_recipe
from recurra.runtime.device import Device
from recurra.store.store import Store
from recurra.web.origins import OriginPolicy
from recurra.web.responses import STATUS_FOR

MODELS = ROOT / "tests/formats/1"
EXPECTED = json.loads((MODELS / "expected.json").read_text("utf-8"))
TEXT, SONG = EXPECTED["text"], audio_file(tone_audio(EXPECTED["song"]))
NEG = """<ir_version: 8, opset_import: ["" : 17]>
neg (int32[?, 2] x, float[?, 2] w) => (int32[?, 2] y, float[?, 2] z) { y = Neg(x) z = Abs(w) }"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    store = Store(shutil.copytree(MODELS, tmp_path_factory.mktemp("http") / "models"))
    for _ in range(2):
        store.publish("neg", import_onnx_text(NEG))
    with Server(store.root, http=True) as running:
        yield running
        assert "traceback" not in running.log().lower()


@pytest.fixture(scope="module")
def api(served):
    return Api(served.http_url)


@pytest.fixture(scope="module")
def client(served):
    with Client(served.address) as made:
        yield made


def by_grpc(client, name, *inputs, **decoding):
    """The response that HTTP should give, made from gRPC's results."""
    info, results = (
        client.model(name),
        client.predict_many(name, inputs, decoding=Decoding(**decoding)),
    )
    objects = [result_kind(info.result_kind).as_object(one.items, info.labels) for one in results]
    return {"model": info.reference, "results": objects}


def encoded(data):
    return base64.b64encode(data).decode()


def forms_of(name):
    """One input for the model: as Python gives it, as JSON, and as a plain body with its type."""
    given = EXPECTED["others"].get(name, [TEXT])[0]
    if name.startswith("transcribe"):
        return Audio(SONG), {"audio": encoded(SONG)}, (SONG, "audio/wav")
    if name == "caption":
        image = image_bytes(picture(given))
        return Image(image), {"image": encoded(image)}, (image, "image/png")
    if name == "imported":
        values = {"x": [1, 2], "row": 0}
        return total_chunk(1, 2), {"values": values}, (json.dumps(values), None)
    if isinstance(given, list):
        return {"values": np.array(given)}, {"values": given}, (json.dumps(given), None)
    return given, {"text": given}, (given, "text/plain")


@pytest.mark.parametrize("name", [*EXPECTED["models"], *EXPECTED["others"]])
def test_every_task_answers_as_it_does_by_grpc(api, client, name):
    data, as_json, plain = forms_of(name)
    expected, path = by_grpc(client, name, data), f"/v1/models/{name}/predict"
    assert client.predict(name, data).items
    assert api(path, as_json).json == api(path, *plain).json == expected
    assert api(path, {"inputs": [as_json] * 2}).json["results"] == expected["results"] * 2


def test_words_raw_samples_charsets_and_compression(api, client):
    path = "/v1/models/tag-step@1/predict"
    assert api(path, {"inputs": ["A dog", {"words": ["a b", "c"]}, ""]}).json == by_grpc(client, "tag-step", "A dog", ["a b", "c"], "")  # fmt: skip
    expected = by_grpc(client, "tag-step", "Zoë ran")
    assert api(path, "Zoë ran".encode("latin-1"), "text/plain; charset=latin-1").json == expected
    assert api(path, "\ufeffZoë ran", "text/plain").json == expected
    packed = gzip.compress("Zoë ran".encode())
    assert api(path, packed, "text/plain", headers={"Content-Encoding": "gzip"}).json == expected
    assert api(path, iter([b"Zo\xc3", b"\xab ran"]), "text/plain").json == expected
    recording = Recording(Audio(SONG))
    samples, form = b"".join(recording.blocks()), recording.format._asdict()
    answer = api("/v1/models/transcribe-step/predict", {"audio": encoded(samples), "format": form})
    assert answer.json == by_grpc(client, "transcribe-step", Audio(samples, AudioFormat(**form)))


@pytest.mark.parametrize("name", ["forecast", "classify_series"])
def test_a_table_is_read_as_the_command_line_reads_it(api, client, name, tmp_path):
    info = client.model(name)
    task = tasks.get(info.task)
    recipe = check_recipe(task.recipe_class, {**info.recipe, "series_column": "site"})
    columns = recipe.fitted.columns[::-1]
    rows = np.random.default_rng(0).normal(size=(60, len(columns))).round(2).tolist()
    lines = [["site", *columns], *([f"s{n // 30}", *row] for n, row in enumerate(rows))]
    (file := tmp_path / "rows.csv").write_text("\n".join(",".join(map(str, one)) for one in lines))
    series = [one.load() for one in task.read_inputs(str(file), recipe)]
    answer = api(f"/v1/models/{name}/predict?series_column=site", file.read_bytes(), "text/csv")
    assert len(series) == 2 and answer.json == by_grpc(client, name, *series)


def test_null_is_a_missing_measurement(api, client):
    rows = [[1.0, 2.0, 3.0], [None, 2.5, 3.0], [1.5, 2.0, 1.0]]
    answer = api("/v1/models/forecast/predict", {"values": {"history": rows}})
    assert answer.json == by_grpc(client, "forecast", {"history": np.array(rows, float)})
    refused = api("/v1/models/imported/predict", {"values": {"x": [1, None], "row": 0}})
    assert refused.error == (400, "BadInput") and "numbers" in refused.json["error"]["message"]


@pytest.mark.parametrize(
    "name, query, decoding",
    [
        ("translate", "beam=3&alternatives=2", {"beam": 3, "alternatives": 2}),
        ("generate", "seed=7&max_tokens=9&top_p=0.5&stop=zz&stop=q", {"seed": 7, "max_tokens": 9, "top_p": 0.5, "stop": ["zz", "q"]}),
        ("generate", "score_only=true", {"score_only": True}),
    ],
)  # fmt: skip
def test_decoding_comes_in_the_json_or_the_url(api, client, name, query, decoding):
    expected, path = by_grpc(client, name, "the dog", **decoding), f"/v1/models/{name}/predict"
    assert expected != by_grpc(client, name, "the dog")
    assert api(path, {"text": "the dog", "decoding": decoding}).json == expected
    assert api(f"{path}?{query}", "the dog", "text/plain").json == expected


JSON = "application/json"


@pytest.mark.parametrize(
    "target, body, content_type, status, words",
    [
        ("nobody/predict", {"text": "a"}, None, 404, "nobody"),
        ("%ff%00/predict", {"text": "a"}, None, 404, "model"),
        ("tag-step/predict", "{", JSON, 400, "not JSON"),
        ("tag-step/predict", "[1]", JSON, 400, "must be an object"),
        ("tag-step/predict", {}, None, 400, "exactly one of"),
        ("tag-step/predict", {"text": "a", "words": ["a"]}, None, 400, "exactly one of"),
        ("tag-step/predict", {"txt": "a"}, None, 400, "unknown key 'txt'"),
        ("tag-step/predict", {"text": ["a"]}, None, 400, "inputs"),
        ("tag-step/predict", {"words": [1]}, None, 400, "list of strings"),
        ("tag-step/predict", {"values": [[1]]}, None, 400, "takes text"),
        ("tag-step/predict", {"image": "AAAA"}, None, 400, "text"),
        ("tag-step/predict", {"inputs": "a"}, None, 400, "is a list"),
        ("tag-step/predict", {"inputs": ["a"] * 1025}, None, 413, "1024"),
        ("tag-step/predict", b"\xff", "text/plain", 400, "charset"),
        ("tag-step/predict", b"a", "text/plain; charset=zlib", 400, "charset"),
        ("tag-step/predict", '{"text": "a"}', "application/x-www-form-urlencoded", 415, "text/plain"),
        ("tag-step/predict", SONG, "audio/wav", 415, "takes text"),
        ("tag-step/predict?beam=2", "a", None, 400, "takes no beam"),
        ("translate/predict?bean=2", "a", None, 400, "unknown parameter"),
        ("translate/predict?beam=x", "a", None, 400, "whole number"),
        ("translate/predict?beam=17", "a", None, 413, "16"),
        ("translate/predict?beam=2", {"text": "a", "decoding": {"beam": 3}}, None, 400, "both"),
        ("generate/predict", {"text": "a", "decoding": {"stop": 3}}, None, 400, "list"),
        ("generate/predict", {"text": "a", "decoding": {"score_only": "no"}}, None, 400, "true or false"),
        ("transcribe-step/predict", {"audio": "é"}, None, 400, "base64"),
        ("transcribe-step/predict", {"audio": "", "format": {"rate": 8000, "encoding": []}}, None, 400, "encoding"),
        ("transcribe-step/predict", b"noise", "audio/wav", 400, "WAV"),
        ("forecast/predict", {"values": [[1, 2], [3]]}, None, 400, "equally long"),
        ("forecast/predict", {"values": [[None, {}, "a"]]}, None, 400, "numbers"),
        ("forecast/predict", "p,q\n1,2\n", "text/csv", 400, "has no column"),
        ("forecast/predict?dates=soon", "p,q\n1,2\n", "text/csv", 400, "dates"),
    ],
    ids=lambda value: str(value)[:24],
)  # fmt: skip
def test_a_bad_request_gets_a_clear_error(api, target, body, content_type, status, words):
    answer = api(f"/v1/models/{target}", body, content_type)
    assert answer.status == status and words in answer.json["error"]["message"]


def test_steps_match_the_document(api, client):
    path = "/v1/models/tag-step/step"
    first = api(path, {"text": TEXT[:20], "state": None}).json
    last = api(path, {"text": TEXT[20:], "state": first["state"], "close": True}).json
    tokens = [token for one in (first, last) for token in one["results"][0]["tokens"]]
    assert [{"tokens": tokens}] == by_grpc(client, "tag-step", TEXT)["results"]


def test_an_error_has_the_index_of_its_input(api):
    for bad in {"words": 3}, {"words": ["a" * 2000]}:
        assert (
            api("/v1/models/tag-step/predict", {"inputs": ["a", bad]}).json["error"]["index"] == 1
        )


def test_an_unknown_route_or_method_is_answered_in_json(served):
    assert fetch(f"{served.http_url}/v3").error == (404, "UnknownRoute")
    answer = fetch(f"{served.http_url}/v1/models/tag-step/predict")
    assert (answer.error, answer.headers["Allow"]) == ((405, "WrongMethod"), "POST")


def test_the_models_are_listed(api, client):
    assert [one["name"] for one in api("/v1/models").json["models"]] == [one.name for one in client.models()]  # fmt: skip
    every = api("/v1/models?every_version=true").json["models"]
    assert {one["version"]: one["live"] for one in every if one["name"] == "neg"} == {1: False, 2: True}  # fmt: skip
    assert api("/v1/models/tag-step").json["labels"] == list(client.model("tag-step").labels)
    assert api("/v1/health").json == {"status": "serving"}


async def test_the_document_has_every_route_and_no_other(api):
    gate = Gate(Access(), OriginPolicy(None), Limits(), None)
    app = make_app(Driver(Catalog(Store(MODELS), Device(), Limits())), gate)
    routes = [route for route in app.router.routes() if route.method != "HEAD"]
    documented = {
        (method.upper(), path): operation.get("security") == []
        for path, item in api.document["paths"].items()
        for method, operation in item.items()
        if method != "parameters"
    }
    assert documented.keys() == {(one.method, one.resource.canonical) for one in routes}
    assert all(
        one in gate.public for one in routes if documented[one.method, one.resource.canonical]
    )
    schemas = api.document["components"]["schemas"]
    assert tuple(schemas["Decoding"]["properties"]) == Decoding._fields
    assert schemas["Error"]["properties"]["code"]["enum"] == [one.__name__ for one in STATUS_FOR]


# The Open Inference Protocol.


@pytest.fixture
def tritons(served):
    with triton.InferenceServerClient(served.http_address) as made:
        yield made


def tensors(binary, **arrays):
    return [
        triton.InferInput(name, list(one.shape), np_to_triton_dtype(one.dtype)).set_data_from_numpy(one, binary)
        for name, one in arrays.items()
    ]  # fmt: skip


def test_tritons_client_reads_what_its_grpc_client_reads(served, tritons):
    assert tritons.is_server_live() and tritons.is_server_ready()
    assert tritons.is_model_ready("neg", "1") and not tritons.is_model_ready("nobody")
    assert "binary_tensor_data" in tritons.get_server_metadata()["extensions"]
    with tritonclient.grpc.InferenceServerClient(served.address) as other:
        listed, described = other.get_model_repository_index(), other.get_model_metadata("neg")
    assert [one["name"] for one in tritons.get_model_repository_index()] == [one.name for one in listed.models]  # fmt: skip
    assert tritons.get_model_metadata("neg")["inputs"] == [
        {"name": one.name, "datatype": one.datatype, "shape": one.shape[:]} for one in described.inputs
    ]  # fmt: skip
    assert tritons.get_model_config("neg")["input"][0] == {"name": "x", "data_type": "TYPE_INT32", "dims": [2]}  # fmt: skip


@pytest.mark.parametrize("binary", [True, False])
def test_tritons_client_runs_tensors_and_text(tritons, client, binary):
    given = tensors(binary, x=np.int32([[1, -2], [3, 4]])) + tensors(True, w=np.float32([[-0.5, 2], [1, -3]]))  # fmt: skip
    outputs = [triton.InferRequestedOutput("z", binary), triton.InferRequestedOutput("y", False)]
    for options in {}, {"outputs": outputs, "request_compression_algorithm": "gzip"}:
        answer = tritons.infer("neg", given, model_version="1", request_id="r", **options)
        assert answer.as_numpy("y").tolist() == [[-1, 2], [-3, -4]]
        assert answer.as_numpy("z").tolist() == [[0.5, 2], [1, 3]]
        assert [answer.get_response()[key] for key in ("id", "model_version")] == ["r", "1"]
    texts = tensors(binary, text=np.array([[b"the dog"], ["Zoë ran".encode()]], object))
    outputs = [triton.InferRequestedOutput("json", binary)]
    answer = tritons.infer("translate", texts, outputs=outputs, parameters={"beam": 2})
    expected = by_grpc(client, "translate", "the dog", "Zoë ran", beam=2)["results"]
    assert list(map(json.loads, answer.as_numpy("json").ravel())) == expected
    with pytest.raises(InferenceServerException, match="a sequence belongs to one streaming call"):
        tritons.infer("translate", texts, sequence_id=1, sequence_start=True)


def test_the_open_inference_routes_match_the_document(api):
    text = {"name": "text", "datatype": "BYTES", "shape": [1], "data": ["the dog"]}
    for model in "/v2/models/tag-step", "/v2/models/imported/versions/1":
        assert [api(model + path).status for path in ("", "/ready", "/config")] == [200] * 3
    assert [api(f"/v2{path}").status for path in ("", "/health/live", "/health/ready")] == [200] * 3
    assert api("/v2/repository/index", "").status == 200
    answer = api("/v2/models/tag-step/infer", {"inputs": [text]})
    assert answer.json["outputs"][0]["data"][0].startswith("the/")
    for change, words in (
        ({"shape": [2]}, "2 strings"),
        ({"shape": [2**70]}, "inputs.0.shape"),
        ({"datatype": "FP8"}, "FP32"),
        ({"data": [1]}, "strings"),
        ({"data": None}, "binary_data_size"),
        ({"data": None, "parameters": {"binary_data_size": 9}}, "9 bytes"),
    ):
        answer = api("/v2/models/tag-step/infer", {"inputs": [text | change]})
        assert answer.status == 400 and words in answer.json["error"]


# OpenAI's transcriptions.


@pytest.fixture
def transcribe(served):
    plain = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served.http_url}/v1", api_key="none", http_client=plain) as made:
        usual = {"model": "transcribe-step", "file": ("song.wav", SONG)}
        yield lambda **options: made.audio.transcriptions.create(**usual | options)


def test_openais_client_gets_every_format(transcribe, client):
    expected = client.predict("transcribe-step", Audio(SONG))
    heard = expected.utterances
    assert transcribe(language="en", temperature=0, prompt="Notes.").text == expected.text != ""
    assert transcribe(response_format="text").strip() == expected.text
    assert transcribe(response_format="srt") == srt(heard)
    assert transcribe(response_format="vtt") == vtt(heard)
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word"])
    type(verbose).model_validate(verbose.to_dict())  # the client itself does not check its types
    recording = Recording(Audio(SONG))
    assert verbose.duration == pytest.approx(recording.frames / recording.format.rate, abs=1e-3)
    assert [(one.text, one.end) for one in verbose.segments] == [(one.text, pytest.approx(one.end_s, abs=1e-3)) for one in heard]  # fmt: skip
    assert [one.word for one in verbose.words] == expected.text.split()
    narrowed = client.predict("transcribe-step", Audio(SONG), decoding=Decoding(vocabulary=["do"]))
    assert transcribe(extra_body={"vocabulary": ["do"]}).text == narrowed.text != expected.text


def test_openais_client_raises_its_own_errors(transcribe):
    for options, error, words in (
        ({"model": "whisper-1"}, openai.NotFoundError, "whisper-1"),
        ({"model": "tag-step"}, openai.BadRequestError, "not a speech recogniser"),
        ({"file": ("a.m4a", b"noise")}, openai.BadRequestError, "WAV, FLAC"),
        ({"file": ("a.wav", b"")}, openai.BadRequestError, "not empty"),
        ({"stream": True}, openai.BadRequestError, "WebSocket"),
        ({"response_format": "diarized_json"}, openai.BadRequestError, "verbose_json"),
    ):
        with pytest.raises(error, match=words):
            transcribe(**options)


async def test_a_transcription_matches_the_document(api):
    form = FormData({"model": "transcribe-step", "response_format": "verbose_json"})
    form.add_field("timestamp_granularities[]", "word")
    form.add_field("file", SONG, filename="song.wav")
    payload, path = form(), "/v1/audio/transcriptions"
    body = await payload.as_bytes()
    assert api(path, body, payload.content_type).json["words"]
    for cut in body[:0], body[:60], body[:-500]:
        assert api(path, cut, payload.content_type).error == (400, "BadInput")
    assert api(path, body, "multipart/form-data").error == (400, "BadInput")
    assert api(path, SONG, "audio/wav").error == (415, "UnsupportedType")
