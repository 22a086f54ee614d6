"""The training service, with real jobs in real processes."""

import gzip
import json
import os
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from operator import attrgetter

import grpc
import pytest

from fixtures.audio import write_tone_clips
from fixtures.environment import ROOT
from fixtures.processes import Server, eventually, free_address, recurra, scrape
from fixtures.text import column_text, pairs
from recurra.api.jobs import JobState
from recurra.catalog.local import Local
from recurra.client import JobSpec, Trainer, errors
from recurra.store.store import Store
from recurra.tasks.transcribe import data as speech
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.training.service.queue import FORMAT, Plan, Queue
from recurra.v1 import training_pb2 as pb
from recurra.v1.training_pb2_grpc import TrainingStub

SMALL = ["hidden=16", "embedding=16", "layers=1", "epochs=4"]
SET = [part for one in SMALL for part in ("--set", one)]
FOREVER = [*SMALL, "epochs=100000", "patience=100000"]


def start(folder, *options, **process):
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data/train.txt").write_text(column_text(200))
    places = ["--state", folder / "state", "--data", folder / "data"]
    return Server(folder / "models", *places, *options, service="trainer", **process)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trainer")


@pytest.fixture(scope="module")
def service(folder):
    with start(folder, "--max-upload-gb", 0.01, "--metrics", metrics := free_address()) as running:
        running.metrics = metrics
        yield running
        assert "traceback" not in running.log().lower()
        assert not [part.path for part in running.process.memory_maps() if "libtorch" in part.path]


@pytest.fixture
def trainer(service):
    with Trainer(service.address) as client:
        yield client


def ending(trainer, job):
    updates = list(trainer.watch(job.id))
    return updates[-1][0], [message for _, messages in updates for message in messages]


def test_upload_train_watch_list_and_fine_tune(service, folder, tmp_path):
    remote, file = ["--server", service.address], tmp_path / "my words, 2.txt.gz"
    file.write_bytes(gzip.compress(column_text(200).encode()))
    (tmp_path / "recipe.yaml").write_text("cell: gru\nlicense: MIT\n")
    done = recurra(
        "train",
        "tag",
        "--train",
        file,
        "--name",
        "m",
        "--recipe",
        tmp_path / "recipe.yaml",
        *SET,
        *remote,
    )
    assert (done.stdout, "epoch 4: " in done.stderr) == ("m@1\n", True)

    tuning = [
        "train",
        "tag",
        "--train",
        "data:train.txt",
        "--name",
        "m",
        "--from",
        "m",
        "--no-promote",
        *remote,
    ]
    number = recurra(
        *tuning, "--set", "epochs=1", "--set", "learning_rate=1e-9", "--detach"
    ).stdout.strip()
    assert recurra("jobs", "watch", number, *remote).stdout == "m@2\n"
    store, text = Store(folder / "models"), "The old duck asked a dog."
    tuned = store.manifest("m", 2)
    assert (tuned.base, tuned.recipe["cell"], tuned.license, store.live("m")) == (
        "m@1",
        "gru",
        "MIT",
        1,
    )
    before, after = (
        Local(store.root, int8=False).predict(name, text).tokens for name in ("m@1", "m@2")
    )
    assert [t.score for t in after] == pytest.approx([t.score for t in before], abs=1e-4)
    assert "another shape than m@1's" in recurra(*tuning, "--set", "hidden=8", check=False).stderr

    listed = [json.loads(line) for line in recurra("jobs", "--json", *remote).stdout.splitlines()]
    assert [(job["state"], job["model"]) for job in listed] == [
        ("succeeded", "m@1"),
        ("succeeded", "m@2"),
        ("failed", ""),
    ]
    assert scrape(service.metrics)['recurra_jobs{state="succeeded"}'] == 2
    eventually(lambda: not list((folder / "state/runs").iterdir()))


def test_aligned_files_and_audio_are_uploaded_and_can_fine_tune(service, folder, store, tmp_path):
    for name in ("translator-gru", "speech-lstm"):
        Store(folder / "models").publish(name, store.read(name, 1))
    for name, lines in zip(("a.en", "a.xx"), zip(*pairs(12), strict=True), strict=True):
        (tmp_path / name).write_text("\n".join(lines))
    manifest = write_tone_clips(tmp_path, 12)
    manifest.write_text(
        manifest.read_text().replace("\n0-", f"\n{tmp_path}/0-").replace("text", "said")
    )
    for task, name, source, more in [
        ("translate", "translator-gru", f"{tmp_path}/a.en,{tmp_path}/a.xx", []),
        ("transcribe", "speech-lstm", manifest, ["--set", "text_column=said"]),
    ]:
        files = ["--train", source, "--dev", source, "--set", "epochs=1", *more]
        done = recurra(
            "train", task, *files, "--name", name, "--from", name, "--server", service.address
        )
        assert (done.stdout, "on 12 examples, with 12 for dev" in done.stderr) == (
            f"{name}@2\n",
            True,
        )


def test_parts_of_a_file_survive_packing(tmp_path):
    write_tone_clips(tmp_path, 1)
    (tmp_path / "list").write_text(
        "path,text,offset,duration\n0-0.wav,do,0.0371,0.2\n0-0.wav,re,0.3,\n"
    )
    pack = speech.pack(str(tmp_path / "list"), TranscribeRecipe(), "there")
    for name, content in pack.files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else shutil.copy(
            content, tmp_path / name
        )
    here, there = (
        speech.read_examples(str(tmp_path / name), TranscribeRecipe())
        for name in ("list", pack.source)
    )
    assert [(clip.text, clip.audio()) for clip in there] == [
        (clip.text, clip.audio()) for clip in here
    ]


def test_cancelling_stops_a_running_job_and_a_waiting_one(service, trainer):
    running, waiting = (
        trainer.submit(JobSpec("tag", "long", "train.txt", overrides=FOREVER)) for _ in range(2)
    )
    next(job for job, _ in trainer.watch(running.id) if job.done)
    assert [job.state for job in trainer.jobs()[-2:]] == ["running", "queued"]
    assert recurra("jobs", "--server", service.address, "cancel", waiting.id).stdout.endswith(
        "cancelled\n"
    )
    assert trainer.cancel(running.id).state == ending(trainer, running)[0].state == "cancelled"
    eventually(lambda: not service.process.children())
    with pytest.raises(errors.BadInput, match="no job 999"):
        trainer.cancel(999)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"name": "../m"}, "not a model name"),
        ({"task": "os"}, "unknown task"),
        ({"overrides": ["hiden=1"]}, "unknown recipe key"),
        ({"overrides": ["epochs=0"]}, "epochs is '0'"),
        ({"recipe": __file__}, "unknown recipe"),
        ({"base": "../models/m"}, "unknown model"),
        ({"train": "../state/jobs.sqlite"}, "plain relative path"),
        ({"train": __file__}, "plain relative path"),
        ({"dev": "train.txt,../data/train.txt"}, "plain relative path"),
        ({"train": "http://127.0.0.1:1/a"}, "plain relative path"),
        ({"train": "zip::train.txt"}, "reads only"),
        ({"train": "link.txt"}, "reads only"),
        ({"train": "-"}, "no file '-'"),
        ({"upload": ".."}, "no upload"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_a_bad_job_is_refused_at_once(trainer, folder, changes, message):
    if not (folder / "data/link.txt").exists():
        (folder / "data/link.txt").symlink_to(__file__)
    before = len(trainer.jobs())
    with pytest.raises((errors.BadInput, errors.UnknownModel), match=message):
        trainer.submit(JobSpec("tag", "m", "train.txt")._replace(**changes))
    assert len(trainer.jobs()) == before


def test_a_manifest_leads_nowhere_outside_its_upload(trainer, service, tmp_path):
    write_tone_clips(tmp_path, 1)
    for path in (tmp_path / "0-0.wav", f"http://{service.metrics}/metrics"):
        upload = trainer.upload([("list.csv", f"path,text\n{path},do\n".encode())])
        job, _ = ending(
            trainer, trainer.submit(JobSpec("transcribe", "m", "list.csv", upload=upload))
        )
        assert (job.state, "list.csv:2: a job reads only its upload" in job.error) == (
            "failed",
            True,
        )


def test_a_bad_upload_leaves_nothing(trainer, service, folder):
    kept = set((folder / "state/uploads").iterdir())
    for files, message in [
        ([("a/../../b", b"x")], "plain relative path"),
        ([("/b", b"x")], "plain relative path"),
        ([("a", b"x"), ("a", b"y")], "File exists"),
        ([("a", b"x"), ("a/b", b"y")], "cannot upload"),
        ([("a", b"x"), ("b", "no-such-file")], "cannot read no-such-file"),
        ([("a", bytes(11_000_000))], "10,000,000 bytes"),
        ([], "no file"),
    ]:
        with pytest.raises((errors.BadInput, errors.TooLarge), match=message):
            trainer.upload(files)
    with grpc.insecure_channel(service.address) as channel:
        with pytest.raises(grpc.RpcError, match="cut short"):
            TrainingStub(channel).Upload(iter([pb.UploadRequest(name="a", data=b"x")]))
        endless = iter(lambda: pb.UploadRequest(name=os.urandom(8).hex(), data=b"x"), None)
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            TrainingStub(channel).Upload(endless, timeout=0.3)
    eventually(lambda: set((folder / "state/uploads").iterdir()) == kept)


def test_a_trainer_killed_mid_epoch_and_mid_publish_finishes_its_job(tmp_path):
    address, store = free_address(), Store(tmp_path / "models")
    spec = JobSpec("tag", "m", "train.txt", overrides=[*SMALL, "epochs=30", "patience=30"])
    claims = tmp_path / "models/.claims/m"

    def kill(service):
        (job,) = service.process.children()
        service.process.kill()
        eventually(lambda: not job.is_running() or job.status() == "zombie")

    with Trainer(address) as trainer:
        with start(tmp_path, listen=address) as service:
            assert (
                "another trainer"
                in recurra(
                    "trainer", "--state", tmp_path / "state", "--listen", "127.0.0.1:0", check=False
                ).stderr
            )
            updates = trainer.watch(trainer.submit(spec).id)
            said = []
            for _, messages in updates:
                said += messages
                if any(message.startswith("epoch 2") for message in said):
                    break
            kill(service)
        # Noting the version that was live is a publish's last read. From a pipe, it never ends.
        store.publish("m", Store(ROOT / "tests/formats/1").read("tag-whole", 1))
        os.mkfifo(tmp_path / "models/m/earlier")
        with start(tmp_path, listen=address) as service:
            eventually(lambda: store.versions("m") == [1, 2], 120)
            with pytest.raises(errors.BadInput, match="too late"):
                trainer.cancel(1)
            kill(service)
        # As if it had died a moment sooner, with a file of the version still unwritten.
        for path in ("earlier", "2/manifest.json", "2/whole.onnx"):
            (tmp_path / "models/m" / path).unlink()
        assert (store.versions("m"), store.live("m")) == ([1], 1)
        with start(tmp_path, listen=address):
            rest = list(updates)
            undisturbed, _ = ending(trainer, trainer.submit(spec._replace(name="calm")))
    said += [message for _, messages in rest for message in messages]
    assert (rest[-1][0].model, undisturbed.model) == ("m@2", "calm@1")
    assert (store.versions("m"), store.live("m"), len(list(claims.iterdir()))) == ([1, 2], 2, 2)
    assert sum(message.startswith("resuming after") for message in said) == 2
    assert (
        store.read("m", 2).files["weights.safetensors"]
        == store.read("calm", 1).files["weights.safetensors"]
    )


def test_a_job_that_keeps_dying_fails(tmp_path):
    with start(tmp_path) as service, Trainer(service.address) as trainer:
        job, killed = trainer.submit(JobSpec("tag", "m", "train.txt", overrides=FOREVER)), set()
        for _ in range(3):
            (process,) = eventually(lambda: set(service.process.children()) - killed)
            process.kill()
            killed.add(process)
        assert "died 3 times" in ending(trainer, job)[0].error


def test_writes_that_fail_are_clear_errors_and_harm_nothing(tmp_path, store):
    mine = Store(tmp_path / "models")
    mine.publish("m", store.read("bigru-tagger", 1))
    with start(tmp_path) as service, Trainer(service.address) as trainer:
        # Past this a write fails, as on a full disk. Its jobs inherit it.
        service.process.rlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        with pytest.raises(errors.ServerFull, match="cannot keep the upload"):
            trainer.upload([("a", bytes(600_000))])
        job, _ = ending(
            trainer, trainer.submit(JobSpec("tag", "m", "train.txt", overrides=["epochs=1"]))
        )
        assert (job.state, "checkpoint.safetensors: File too large" in job.error) == (
            "failed",
            True,
        )
        assert trainer.upload([("a", b"small")])
    assert (mine.versions("m"), mine.read("m", 1)) == ([1], store.read("bigru-tagger", 1))


def fail_to_publish(trainer, spec, store):
    """Run a job whose model's folder in the store turns into a file once it is training."""
    for job, messages in trainer.watch(trainer.submit(spec).id):  # noqa: B007
        if any(message.startswith("training on") for message in messages):
            store.mkdir(exist_ok=True)
            (store / spec.name).write_text("in the way")
    return job


def test_a_job_that_cannot_publish_keeps_its_model_for_a_retry(tmp_path):
    store, runs = Store(tmp_path / "models"), tmp_path / "state/runs"
    spec = JobSpec("tag", "m", "train.txt", overrides=SMALL)
    with start(tmp_path) as service, Trainer(service.address) as trainer:
        job = fail_to_publish(trainer, spec, store.root)
        eventually(lambda: not service.process.children())
        assert list(runs.glob("1/*/checkpoint.safetensors"))
        assert (job.state, job.run_kept) == ("failed", True)
        assert "trained, but could not be published" in job.error
        told = recurra("jobs", "watch", 1, "--server", service.address, check=False).stderr
        assert "`recurra jobs retry 1`" in told
        for call in (lambda: trainer.retry(1), lambda: trainer.submit(spec)):
            with pytest.raises(errors.ServerFull, match=r"^cannot write to the store"):
                call()
        assert trainer.jobs() == [job]
        _, said_before = ending(trainer, job)

    # The model outlasts a restart, and needs neither its data nor another epoch.
    (store.root / "m").unlink()
    with start(tmp_path) as service, Trainer(service.address) as trainer:
        (tmp_path / "data/train.txt").unlink()
        assert recurra("jobs", "retry", 1, "--server", service.address).stdout == "m@1\n"
        job, said = ending(trainer, job)
        assert (job.state, job.error, job.run_kept) == ("succeeded", "", False)
        assert said[len(said_before) + 1 :] == ["publishing the model that was kept"]
        with pytest.raises(errors.BadInput, match="only a failed job"):
            trainer.retry(1)
        eventually(lambda: not list(runs.iterdir()))
    assert len(Local(store.root).predict("m", "The old duck.").tokens) == 4


def test_kept_runs_hold_their_uploads_until_they_expire_or_are_cancelled(tmp_path):
    state, now, day_s = tmp_path / "state", time.time(), 24 * 3600
    uploads = {job: state / "uploads" / (str(job) * 32) for job in (1, 2)}
    state.mkdir()
    with closing(Queue(state / "jobs.sqlite")) as queue:
        for job, age_s in (1, 29 * day_s), (2, 31 * day_s):
            names = {"upload": uploads[job].name, "train": "a", "dev": "", "base": "", "key": "k"}
            queue.add("tag", "m", Plan(recipe={}, promote=True, **names))
            queue.move(job, JobState.FAILED, error="the disk was full")
            checkpoint = state / f"runs/{job}/m-0/checkpoint.safetensors"
            for path in (checkpoint, uploads[job] / "a"):
                path.parent.mkdir(parents=True)
                path.touch()
            for path in (checkpoint, uploads[job]):
                os.utime(path, (now - age_s, now - age_s))
    with start(tmp_path) as service, Trainer(service.address) as trainer:
        eventually(lambda: list((state / "uploads").iterdir()) == [uploads[1]])
        assert [job.run_kept for job in trainer.jobs()] == [True, False]
        assert [path.name for path in (state / "runs").iterdir()] == ["1"]
        with pytest.raises(errors.BadInput, match="there is no upload"):
            trainer.retry(2)
        cancelled = trainer.cancel(1)
        assert (cancelled.state, cancelled.error) == ("cancelled", "the disk was full")
        assert not list((state / "runs").iterdir())
        with pytest.raises(errors.BadInput, match="only a failed job"):
            trainer.retry(1)


def test_a_job_whose_loss_diverges_names_no_file_and_keeps_none(trainer, folder):
    # Each epoch is one step, so the first leaves a checkpoint before the weights overflow.
    overrides = [*SMALL, "learning_rate=1e30", "batch_tokens=100000", "optimizer=adamw"]
    upload = trainer.upload([("few.txt", column_text(2).encode())])
    job, said = ending(
        trainer, trainer.submit(JobSpec("tag", "m", "few.txt", upload=upload, overrides=overrides))
    )
    assert any(message.startswith("epoch 1:") for message in said)
    assert ("stopped being finite" in job.error, "/" in job.error) == (True, False)
    assert (job.run_kept, (folder / f"state/runs/{job.id}").exists()) == (False, False)


def test_a_released_queue_opens_whole_and_a_newer_one_is_refused(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "jobs.sqlite")) as database:
        database.executescript((ROOT / "tests/formats/queue-2.sql").read_text())
        with closing(Queue(path)) as queue:
            assert [(job.state, job.model) for job in queue.latest()] == [
                ("succeeded", "m@1"),
                ("queued", ""),
            ]
            assert (queue.messages(1, 0), queue.plan(2).recipe) == (["epoch 1"], {"epochs": 2})
            queue.add_point(2, "loss", 0.5, 3)
            assert queue.points(1) == [("score", 1, 90)]
            queue.move(2, JobState.RUNNING)
            queue.note_epoch(2, 1, 2)
            queue.note_score(2, "f1", 80.0)
            queue.note_progress(2, 0.5, 3, remaining_s=7.0)
            queue.note_epoch(2, 2, 2)
            shown = attrgetter("epoch", "epochs", "remaining_s", "metric", "score")
            assert list(map(shown, queue.latest())) == [(0, 0, 0, "", 0), (2, 2, 7, "f1", 80)]
            queue.move(2, JobState.CANCELLED)
            assert queue.get(2).remaining_s == 0
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(errors.SetupError, match="upgrade Recurra"):
        Queue(path)


def test_two_torchrun_processes_take_the_steps_of_one(tmp_path):
    (tmp_path / "train.txt").write_text(column_text(100))
    steady = [
        "dropout=0",
        "feature_dropout=0",
        "rare_count=0",
        "mixed_precision=false",
        "optimizer=adamw",
        "batch_tokens=20",
    ]
    train = [
        "train",
        "tag",
        "--train",
        tmp_path / "train.txt",
        "--models",
        tmp_path,
        *SET,
        *(f"--set={one}" for one in steady),
    ]
    recurra(*train, "--name", "one")
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_address().split(':')[1]}",
    ]
    done = subprocess.run(
        [*launch, "-m", "recurra.cli", *train, "--name", "two"],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert (done.returncode, done.stdout, done.stderr.count("on 2 processes")) == (
        0,
        "two@1\n",
        1,
    ), done.stderr
    one, two = (
        Local(tmp_path, int8=False).predict(name, "The old duck asked a dog.").tokens
        for name in ("one", "two")
    )
    assert [t.score for t in two] == pytest.approx([t.score for t in one], abs=1e-3)
