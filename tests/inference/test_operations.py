"""Running a server: following its store, tokens, TLS, deadlines and metrics."""

import gc
import json
import os
import shutil
import weakref

import grpc
import pytest
import trustme

from fixtures.processes import Server, eventually, free_address, recurra, scrape
from fixtures.results import finals
from fixtures.text import TEXT
from recurra.catalog.catalog import Catalog
from recurra.catalog.local import LIMITS, Local
from recurra.client import Client, Decoding, Trainer, errors
from recurra.runtime.device import Device
from recurra.store.manifest import Bundle, checksum
from recurra.store.store import Store

TOKEN, OTHER = "inference-0123456789", "training-0123456789"
TOKENS = {"RECURRA_INFERENCE_TOKEN": TOKEN, "RECURRA_TRAINING_TOKEN": OTHER}


@pytest.fixture
def mine(store, tmp_path):
    made = Store(tmp_path / "models")
    made.publish("m", store.read("lstm-lookahead-tagger", 1))
    return made


def with_file(bundle, name, data):
    manifest = bundle.manifest.model_copy(
        update={"files": bundle.manifest.files | {name: checksum(data)}}
    )
    return Bundle(manifest, {**bundle.files, name: data})


def test_a_server_follows_its_store_and_a_stream_keeps_its_version(mine, store):
    metrics, where = free_address(), ["--models", mine.root]
    options = ["--poll-s", 0.05, "--unload-after-s", 0.2, "--metrics", metrics]

    def loaded():
        return [
            name.split('version="')[1][0]
            for name in scrape(metrics)
            if name.startswith("recurra_model_streams")
        ]

    with Server(mine.root, *options) as server, Client(server.address) as client:
        old = client.open("m")
        old.send(TEXT[:20])
        mine.publish("m", store.read("bigru-tagger", 1))
        eventually(lambda: client.model("m").version == 2)
        assert client.predict("m", TEXT) == Local(store.root).predict("bigru-tagger", TEXT)
        assert loaded() == ["1", "2"]
        old.send(TEXT[20:])
        old.close()
        assert finals(old) == Local(store.root).predict("lstm-lookahead-tagger", TEXT).tokens
        eventually(lambda: loaded() == ["2"])

        mine.publish("m", with_file(store.read("bigru-tagger", 1), "whole.onnx", b"no graph"))
        eventually(lambda: "m@3 cannot be loaded" in client.models()[0].problem)
        assert client.model("m").version == 2
        with Server(mine.root) as restarted, Client(restarted.address) as other:
            assert other.model("m").version == 2

        assert recurra("models", "rollback", "m", *where).stdout == "m@2\n"
        assert recurra("models", *where, "promote", "m@1").stdout == "m@1\n"
        eventually(lambda: client.model("m").version == 1)
        assert "is live" in recurra("models", "remove", "m@1", *where, check=False).stderr
        recurra("models", "remove", "m@3", *where)
        assert recurra("models", *where).stdout == "m@1  tag  live\nm@2  tag\n"
        for version in (2, 1):
            mine.remove("m", version)
        eventually(lambda: not loaded())
        with pytest.raises(errors.UnknownModel):
            client.predict("m", TEXT)
        assert server.log().count("not serving a model") == 1


def test_a_version_that_loads_but_cannot_run_is_never_served(mine, store):
    catalog = Catalog(mine, Device(), LIMITS, serving=True)
    first = weakref.ref(catalog.get("m").pipeline)
    good = store.read("lstm-lookahead-tagger", 1)
    mine.publish(
        "m",
        with_file(
            good,
            "codec.json",
            json.dumps(json.loads(good.files["codec.json"]) | {"labels": []}).encode(),
        ),
    )
    catalog.refresh(0)
    assert (catalog.get("m").info.version, catalog.list()[0].problem) == (
        1,
        "model m@2 fails on any input",
    )
    mine.publish("m", good)
    catalog.refresh(0)
    gc.collect()
    assert (catalog.get("m").info.version, first()) == (3, None)


def test_copying_adds_only_new_names(mine, store, tmp_path):
    for name in ("bigru-tagger", "translator-gru"):
        shutil.copytree(store.root / name, tmp_path / "theirs" / name)
    shutil.copytree(store.root / "gru-tagger", tmp_path / "theirs/m")
    copy = ["models", "copy", tmp_path / "theirs", "--models", mine.root]
    assert [recurra(*copy).stdout for _ in range(2)] == ["bigru-tagger@1\ntranslator-gru@1\n", ""]
    assert mine.read("translator-gru", 1) == store.read("translator-gru", 1)


def test_each_service_takes_its_own_token_over_tls(mine, tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := tmp_path / "own.pem"
    )
    tls, env = ["--tls-cert", pem, "--tls-key", pem], os.environ | TOKENS
    with (
        Server(mine.root, *tls, env=env) as server,
        Server(
            mine.root, *tls, "--state", tmp_path / "state", service="trainer", env=env
        ) as trainer,
    ):
        serving, training = f"grpcs://{server.address}", f"grpcs://{trainer.address}"
        with (
            Client(serving, token=TOKEN, ca=ca) as client,
            Trainer(training, token=OTHER, ca=ca) as jobs,
        ):
            assert finals(client.stream("m", TEXT)) == client.predict("m", TEXT).tokens
            assert jobs.jobs() == []
        for wrong in ("", OTHER, TOKEN[:-1]):
            with Client(serving, token=wrong, ca=ca) as client:
                for attempt in (
                    client.models,
                    lambda: client.open("m"),
                    lambda: client.predict("m", "a"),
                ):
                    with pytest.raises(errors.Unauthenticated):
                        attempt()
        with Trainer(training, token=TOKEN, ca=ca) as jobs:
            for attempt in (
                jobs.jobs,
                lambda: jobs.upload([("a", b"")]),
                lambda: list(jobs.watch(1)),
            ):
                with pytest.raises(errors.Unauthenticated):
                    attempt()
        for address in (serving, server.address):  # an authority that it does not know, and no TLS
            with Client(address, token=TOKEN) as client, pytest.raises(errors.Unavailable):
                client.models()
        monkeypatch.setenv("RECURRA_TLS_CA", str(ca))
        recurra("health", serving)
        assert "needs a token" in recurra("models", "--server", serving, check=False).stderr
        monkeypatch.setenv("RECURRA_INFERENCE_TOKEN", TOKEN)
        assert recurra("models", "--server", serving).stdout.startswith("m@1")
        assert not [token for token in (TOKEN, OTHER) if token in server.log() + trainer.log()]


@pytest.mark.parametrize("service, variable", [*zip(["serve", "trainer"], TOKENS, strict=True)])
def test_a_service_refuses_an_unsafe_start(mine, monkeypatch, tmp_path, service, variable):
    def refused(*options):
        return recurra(service, "--models", mine.root, *options, check=False).stderr

    monkeypatch.chdir(tmp_path)
    assert f"so set {variable}, or pass --allow-anyone" in refused("--listen", "0.0.0.0:0")
    listen = ["--listen", "127.0.0.1:0"]
    assert "both --tls-cert and --tls-key" in refused(*listen, "--tls-cert", __file__)
    assert "not a PEM certificate" in refused(
        *listen, "--tls-cert", __file__, "--tls-key", __file__
    )
    monkeypatch.setenv(variable, "short")
    assert "16 characters" in refused(*listen)
    for name in TOKENS:
        monkeypatch.setenv(name, TOKEN)
    assert "must differ" in refused(*listen)


def test_a_token_crosses_no_network_in_the_clear_unasked(monkeypatch):
    monkeypatch.setattr(grpc, "insecure_channel", pytest.fail)
    for address in ("example.invalid:1", "127.0.0.1.example.invalid:1"):
        with pytest.raises(errors.BadInput, match="unencrypted"):
            Client(address, token=TOKEN)


def test_metrics_count_and_a_deadline_frees_its_work(store):
    metrics = free_address()
    with Server(store.root, "--metrics", metrics) as server, Client(server.address) as client:
        with client.open("lstm-tagger") as stream:
            for _ in range(3):
                stream.send("a secret ")
                stream.receive()
            for attempt in (client.open, client.model):
                with pytest.raises(errors.UnknownModel):
                    attempt("secret")
            figures = scrape(metrics)
        assert (figures["recurra_streams"], figures['recurra_errors_total{code="NOT_FOUND"}']) == (
            1,
            2,
        )
        for name in ("batch_streams", "queue_seconds", "latency_seconds"):
            assert figures[f'recurra_{name}_count{{model="lstm-tagger"}}'] == 3
        assert (
            0
            < figures['recurra_queue_seconds_sum{model="lstm-tagger"}']
            < figures['recurra_latency_seconds_sum{model="lstm-tagger"}']
        )

        with Client(server.address, timeout_s=0.3) as hurried, pytest.raises(errors.TimedOut):
            hurried.predict_many("translator-lstm", [TEXT * 6] * 500, decoding=Decoding(16))
        eventually(
            lambda: (
                not any(
                    v for k, v in scrape(metrics).items() if k.startswith("recurra_model_streams")
                )
            ),
            2,
        )
        assert "secret" not in server.log() + str(scrape(metrics))
        assert {json.loads(line)["level"] for line in server.log().splitlines()} == {"info"}
