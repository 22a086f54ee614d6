"""The compose stack in a real Docker engine, with faults driven through its API."""

import asyncio
import json
import os
import shutil
import statistics
import time
import urllib.request

import pytest
from playwright.async_api import async_playwright

from fixtures.deployment import running_stack
from fixtures.environment import ROOT
from fixtures.http import fetch
from fixtures.processes import eventually, recurra
from fixtures.results import finals
from fixtures.text import TEXT, column_text, sentences
from recurra.catalog.local import Local
from recurra.client import Audio, AudioFormat, JobSpec, errors
from recurra.core.recording import Recording
from recurra.kinds.tokens import token_objects

pytestmark = pytest.mark.timeout(900)
KILLS, TEXT_STREAMS, SPEECH_STREAMS = 20, 1000, 20
INTERRUPTED = (ROOT / "tests/deploy/interrupted.mjs").read_text().replace("export ", "")
IN_NODE = """
import { once } from "node:events";
const [module, url, token, text] = process.argv.slice(1);
const { Client } = await import(module);
const between = () => (console.log("waiting"), once(process.stdin, "data"));
console.log(JSON.stringify(await interrupted(new Client(url, { token }), text, between)));
"""
IN_CHROMIUM = """async ([url, token, text]) => {
  const { Client } = await import(`${url}/v1/client.js`);
  return (INTERRUPTED)(new Client(url, { token }), text, window.between);
}""".replace("INTERRUPTED", INTERRUPTED)


@pytest.fixture(scope="module")
def stack():
    with running_stack() as running:
        yield running


def test_the_images_are_small_healthy_and_locked_down(stack):
    (replica, _), (trainer,), (proxy,) = map(stack.containers, ("inference", "trainer", "proxy"))
    print(f"the inference image has {replica.image.attrs['Size'] / 1e6:.0f} MB")
    assert replica.image.attrs["Size"] < 500e6
    assert b"No module named 'torch'" in replica.exec_run(["python", "-c", "import torch"]).output
    for container in (replica, trainer, proxy):
        assert container.exec_run("id -u").output.strip() not in (b"0", b"")
        assert container.attrs["State"]["Health"]["Status"] == "healthy"
    services = ("inference", "trainer", "proxy", "prometheus", "console")
    published = [
        host
        for name in services
        for c in stack.containers(name)
        for hosts in c.ports.values()
        for host in hosts or ()
    ]
    assert [host["HostIp"] for host in published] == ["127.0.0.1"] * 5
    assert (ROOT / "deploy/.env").stat().st_mode & 0o077 == 0


def test_a_job_becomes_a_served_model_with_no_restart(stack, tmp_path, monkeypatch):
    started = [replica.attrs["State"]["StartedAt"] for replica in stack.containers("inference")]
    (tmp_path / "train.txt").write_text(
        column_text(300) + "\n" * 2_000_000
    )  # past nginx's usual limit
    train = [
        "train",
        "tag",
        "--train",
        tmp_path / "train.txt",
        "--name",
        "mine",
        "--set",
        "hidden=32",
        "--set",
        "epochs=6",
    ]
    assert "needs a token" in recurra(*train, "--server", stack.trainer_address, check=False).stderr
    for name, token in stack.tokens.items():
        monkeypatch.setenv(name, token)
    assert recurra(*train, "--server", stack.trainer_address).stdout == "mine@1\n"
    assert (
        recurra("predict", "mine", "--server", stack.address, stdin="The dog barked").stdout
        == "The/DET dog/NOUN barked/VERB\n"
    )
    assert len(recurra("models", "--server", stack.address).stdout.splitlines()) == 5
    assert [
        replica.attrs["State"]["StartedAt"] for replica in stack.containers("inference")
    ] == started


def test_a_killed_trainer_finishes_its_job(stack):
    (container,) = stack.containers("trainer")
    with stack.trainer() as trainer, stack.client() as client:
        upload = trainer.upload([("a.txt", column_text(300).encode())])
        spec = JobSpec(
            "tag",
            "hardy",
            "a.txt",
            upload=upload,
            overrides=["hidden=32", "epochs=25", "patience=25"],
        )
        updates = trainer.watch(trainer.submit(spec).id)
        next(job for job, _ in updates if job.done > 0.1)
        container.kill()
        with pytest.raises(errors.UnknownModel):
            client.model("hardy")
        container.start()
        rest = list(updates)
        assert any(message.startswith("resuming") for _, messages in rest for message in messages)
        assert client.model("hardy").reference == rest[-1][0].model == "hardy@1"


def test_the_console_reaches_both_services(stack):
    def get(path):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{stack.console}/{path}") as page:
            return page.read()

    assert b"<title>Recurra" in get("")
    assert "en-pos" in [model["name"] for model in json.loads(get("v1/models"))["models"]]
    assert len(json.loads(get("v1/jobs/1/curves"))["curves"]["score"]) == 6


def test_prometheus_scrapes_every_service(stack):
    def up():
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{stack.prometheus}/api/v1/query?query=up==1") as page:
            return sorted(one["metric"]["job"] for one in json.load(page)["data"]["result"])

    eventually(lambda: up() == ["inference", "inference", "trainer"], 60)


def test_http_goes_through_the_proxy(stack):
    url = f"http://{stack.http_address}/v1/models/en-pos/predict"
    headers = {"Authorization": f"Bearer {stack.tokens['RECURRA_INFERENCE_TOKEN']}"}
    body = json.dumps({"text": TEXT}).ljust(2_000_000)  # past nginx's usual limit
    with stack.client() as client:
        expected = token_objects(client.predict("en-pos", TEXT).tokens)
    assert fetch(url, body, "application/json", headers=headers).json["results"] == [
        {"tokens": expected}
    ]
    assert fetch(url, "a").error == (401, "Unauthenticated")
    assert fetch(url, "a", headers=headers | {"Origin": "https://a.example"}).status == 403


async def test_websockets_in_node_and_chromium_survive_killed_replicas(stack):
    text = TEXT * 20  # long enough for checkpoints
    arguments = [f"http://{stack.http_address}", stack.tokens["RECURRA_INFERENCE_TOKEN"], text]
    module = ROOT / "services/recurra/web/static/recurra.js"
    node = await asyncio.create_subprocess_exec(
        *("node", "--experimental-websocket", "--input-type=module", "-e", INTERRUPTED + IN_NODE),
        *(module.as_uri(), *arguments),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
    )

    def kill_each_replica():
        for replica in stack.containers("inference"):
            replica.kill()
            time.sleep(0.7)
            stack.revive(replica)
            time.sleep(1.2)  # for the proxy to find it again

    async def between():
        await asyncio.to_thread(kill_each_replica)

    try:
        assert await node.stdout.readline() == b"waiting\n"
        async with async_playwright() as playwright:
            path = os.environ.get("CHROMIUM") or shutil.which("chromium")
            page = await (await playwright.chromium.launch(executable_path=path)).new_page()
            await page.expose_function("between", between)
            await page.goto(f"{stack.origin}/v1/health")
            in_chromium = await page.evaluate(IN_CHROMIUM, arguments)
        in_node = json.loads((await node.communicate(b"go\n"))[0])
    finally:
        if node.returncode is None:
            node.kill()
    with stack.client() as client:
        expected = token_objects(client.predict("en-pos", text).tokens)
    for outcome in in_node, in_chromium:
        assert outcome["tokens"] == expected and outcome["reconnections"] > 0


async def test_streams_lose_nothing_while_replicas_are_killed(stack):
    samples = b"".join(Recording(Audio.read(ROOT / "examples/spoken.flac")).blocks())
    form, clock, kills, running = AudioFormat(16_000), time.monotonic, [], True

    async def speak(client, name, audio, chunks, every_s):
        """Gives what it sent, what came back, and when each chunk was sent and answered."""
        sent, got, trips = [], [], []
        async with await client.open(name, audio=audio) as stream:
            for chunk in chunks:
                if not running:
                    break
                started = clock()
                await stream.send(chunk)
                while stream.pending:
                    got += (await stream.receive()).final
                sent.append(chunk)
                trips.append((started, clock()))
                await asyncio.sleep(every_s)
            await stream.close()
            got += finals([update async for update in stream])
        return stream.model, sent, got, trips

    def typed(seed):
        return (word + " " for words, _ in sentences(10**6, seed) for word in words)

    def spoken(seed):
        return (samples[(at := (n + seed) * 3200 % len(samples)) : at + 3200] for n in range(10**6))

    def wreak_havoc():
        replicas = stack.containers("inference")
        (trainer,) = stack.containers("trainer")
        for number in range(KILLS):
            held = [stack.figure(replica, "recurra_streams") for replica in replicas]
            assert max(held) > 0
            victim = replicas[held.index(max(held))]
            kills.append(clock())
            victim.kill()
            time.sleep(0.7)
            if number == 2:  # the live tagger becomes another network
                swap = "from recurra.store.store import Store; s = Store('/models'); s.publish('en-pos-live', s.read('en-pos', 1))"
                assert trainer.exec_run(["python", "-c", swap]).exit_code == 0
            stack.revive(victim)
            time.sleep(1.2)  # for the proxy to find it again

    async with stack.async_client() as client:
        talkers = [
            speak(client, "en-pos-live", None, typed(n), 0.2 + n / 10_000)
            for n in range(TEXT_STREAMS)
        ]
        talkers += [
            speak(client, "en-speech", form, spoken(n), 0.09) for n in range(SPEECH_STREAMS)
        ]
        everyone = asyncio.gather(*talkers)
        await asyncio.sleep(3)
        try:
            await asyncio.to_thread(wreak_havoc)
        finally:
            running = False
        streams = await everyone
        assert (await client.model("en-pos-live")).version == 2
    assert b"no live upstreams" not in stack.containers("proxy")[0].logs()

    calm, pauses = Local(ROOT / "models"), []
    for model, sent, got, trips in streams:
        whole = Audio(b"".join(sent), form) if model == "en-speech@1" else "".join(sent)
        assert (
            model.endswith("@1")
            and got == calm.predict(model.removesuffix("@1"), whole).items != []
        )
        for kill in kills:  # the longest wait of those that were under way, or began just after
            pauses.append(
                max(end - start for start, end in trips if end > kill and start < kill + 0.7)
            )
    words, (_, median, _), worst = (
        sum(len(got) for _, _, got, _ in streams),
        statistics.quantiles(pauses),
        max(pauses),
    )
    print(
        f"{words:,} results; pauses: median {median * 1000:.0f} ms, longest {worst * 1000:.0f} ms"
    )
    print(
        "medians by kill:",
        [round(1000 * statistics.median(pauses[n::KILLS])) for n in range(KILLS)],
    )


def test_a_stopped_replica_exits_cleanly_and_a_frozen_one_is_left(stack):
    replicas = stack.containers("inference")
    with stack.client() as client, client.open("en-pos") as stream:
        got = []
        for piece, harm in (TEXT[:30], "stop"), (TEXT[30:60], "pause"):
            stream.send(piece)
            while stream.pending:
                got += stream.receive(timeout_s=60).final
            holder = max(replicas, key=lambda replica: stack.figure(replica, "recurra_streams"))
            getattr(holder, harm)()
            if harm == "stop":
                assert holder.wait()["StatusCode"] == 0
                stack.revive(holder)
                time.sleep(1.2)
        try:
            stream.send(TEXT[60:])
            stream.close()
            got += finals(stream)
        finally:
            holder.unpause()
        assert got == client.predict("en-pos", TEXT).tokens


def test_the_gpu_override_reserves_the_device(stack):
    files = ["-f", "deploy/compose.yaml", "-f", "deploy/compose.gpu.yaml"]
    services = json.loads(stack.run("docker", "compose", *files, "config", "--format", "json"))[
        "services"
    ]
    for service in services["inference"], services["trainer"]:
        assert service["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == [
            "gpu"
        ]
        assert service["command"][1:3] == ["--device", "cuda"]
    assert (
        services["inference"]["deploy"]["replicas"],
        services["starters"]["build"]["args"]["EXTRAS"],
    ) == (2, "gpu,s3")
