"""The clients and the command line when a source, a process, a server or an input misbehaves."""

import asyncio
import gc
import queue
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
import urllib.request
from contextlib import aclosing, suppress
from pathlib import Path

import grpc
import pytest
from packaging.requirements import Requirement

from fixtures.processes import Server, eventually, recurra
from fixtures.results import finals
from recurra.catalog.local import Local
from recurra.client import AsyncClient, Client, errors
from recurra.hosting.access import Access
from recurra.hosting.handlers import Handlers
from recurra.inference import service
from recurra.v1 import inference_pb2 as pb

ROOT = Path(__file__).parents[2]
TAGGER = "tag-step"
pytestmark = pytest.mark.timeout(40)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in TAGGER, "tree", "imported":
        shutil.copytree(ROOT / "tests/formats/1" / name, root / name)
    return root


@pytest.fixture(scope="module")
def address(models):
    with Server(models) as running:
        yield running.address


@pytest.fixture
def client(address):
    with Client(address) as connected:
        yield connected


@pytest.fixture
async def aclient(address):
    async with AsyncClient(address) as connected:
        yield connected


def words(updates):
    return [token.text for token in finals(updates)]


def python(code, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=30,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_the_errors_module_can_be_imported():
    import recurra.client.errors as public
    from recurra.core import errors as core

    classes = {name: kind for name, kind in vars(core).items() if isinstance(kind, type)}
    assert {name: getattr(public, name) for name in public.__all__} == classes


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt, asyncio.CancelledError])
async def test_a_source_that_exits_or_is_cancelled_ends_the_stream(client, aclient, kind):
    def source():
        yield "some text "
        raise kind

    async def async_source():
        yield "some text "
        raise kind

    with pytest.raises(kind):
        list(client.stream(TAGGER, source()))
    for chunks in source(), async_source():
        with pytest.raises(kind):
            [update async for update in aclient.stream(TAGGER, chunks)]


def test_chunks_before_an_error_in_the_source_are_answered(client):
    def source():
        yield ["one", "two", "three", "four", "five"]
        raise OSError("the source broke")

    updates = []
    with pytest.raises(OSError, match="the source broke"):
        updates.extend(client.stream(TAGGER, source()))
    assert words(updates)[0] == "one"


@pytest.mark.parametrize("then", ["client", "local"])
@pytest.mark.parametrize("arrives_first", [True, False])
def test_a_blocked_source_keeps_its_next_chunk_after_break(client, models, then, arrives_first):
    typed, asked = queue.Queue(), []
    source = iter(lambda: asked.append(1) or typed.get(), None)
    typed.put(["first"])
    for _ in client.stream(TAGGER, source):
        eventually(lambda: len(asked) == 2)  # the client is blocked in the source
        break

    def type_the_rest():
        for chunk in ["second"], ["third"], None:
            typed.put(chunk)

    if arrives_first:
        type_the_rest()
        eventually(lambda: typed.qsize() == 2)
    else:
        threading.Timer(0.1, type_the_rest).start()
    predictor = client if then == "client" else Local(models, device="cpu")
    assert words(predictor.stream(TAGGER, source)) == ["second", "third"]


async def test_an_async_source_survives_break(aclient):
    typed = asyncio.Queue()

    async def read():
        while chunk := await typed.get():
            yield chunk

    source = read()
    typed.put_nowait(["first"])
    async for _ in aclient.stream(TAGGER, source):
        break
    for chunk in ["second"], ["third"], None:
        typed.put_nowait(chunk)
    assert words([update async for update in aclient.stream(TAGGER, source)]) == ["second", "third"]


async def test_chunks_that_were_read_ahead_go_to_the_next_stream(client, aclient, models):
    numbers = [f"{number:0100}" for number in range(500)]  # more than a stream's credit
    for stream in client.stream, Local(models, device="cpu").stream, aclient.stream:
        source = ([number] * 2 for number in numbers)
        updates = stream(TAGGER, source)
        if stream == aclient.stream:
            async with aclosing(updates):
                first = await anext(updates)
        else:
            first = next(updates)
            updates.close()
        rest = words(client.stream(TAGGER, source))[::2]
        last_answered = int((first.final + first.provisional)[-1].text)
        assert rest == numbers[-len(rest) :]
        assert int(rest[0]) - last_answered in (1, 2)  # 2 if the model holds a chunk's first word


async def test_a_source_that_nobody_else_holds_is_ended_after_break(aclient):
    ended = asyncio.Event()

    async def source():
        try:
            yield ["first"]
            await asyncio.Event().wait()
        finally:
            ended.set()

    async for _ in aclient.stream(TAGGER, source()):
        break
    await asyncio.wait_for(ended.wait(), 10)


FORKING = """
import asyncio, os, signal, sys
from recurra.client import AsyncClient, Client, errors

def in_child(work):
    if pid := os.fork():
        os.waitpid(pid, 0)
        return
    signal.alarm(5)
    try:
        print(work(), flush=True)
    except errors.SetupError as error:
        print("refused" if "fork" in str(error) else error, flush=True)
    os._exit(0)

def count(client):
    return sum(len(update.final) for update in client.stream("tag-step", ["a b c"]))

async def count_async():
    async with AsyncClient(sys.argv[1]) as client:
        return sum([len(update.final) async for update in client.stream("tag-step", ["a b c"])])

client = Client(sys.argv[1])
expected = len(client.predict("tag-step", "a b c").tokens)
stream = client.open("tag-step")
in_child(lambda: count(client) == expected)
in_child(lambda: len(client.predict("tag-step", "a b c").tokens) == expected)
in_child(lambda: count(Client(sys.argv[1])) == expected)
in_child(lambda: asyncio.run(count_async()) == expected)
in_child(lambda: stream.send("a "))
in_child(stream.receive)
in_child(lambda: client.close() is None)
asyncio.run(count_async())
in_child(lambda: asyncio.run(count_async()))
stream.send("a b c")
stream.close()
print(sum(len(update.final) for update in stream) == expected)
"""


def test_a_forked_child_streams_or_is_refused_at_once(address):
    assert python(FORKING, address) == [
        *["True"] * 4,
        "refused",
        "refused",
        "True",
        "refused",
        "True",
    ]


async def test_a_collected_client_leaves_nothing_running_once_its_streams_end(address):
    threads, tasks = set(threading.enumerate()), asyncio.all_tasks()
    list(Client(address).stream(TAGGER, ["finished"]))
    Client(address).open(TAGGER)  # dropped while it is open
    kept, kept_async = Client(address).open(TAGGER), await AsyncClient(address).open(TAGGER)
    gc.collect()
    await asyncio.sleep(2.2)  # past the calls' next look at their clients
    kept.send(["dog"])
    kept.close()
    await kept_async.send(["dog"])
    await kept_async.close()
    assert words(kept) == words([update async for update in kept_async]) == ["dog"]

    def left():  # but for the one poller of gRPC's asyncio API
        new = {thread for thread in threading.enumerate() if "_poll" not in thread.name} - threads
        return new | asyncio.all_tasks() - tasks

    for _ in range(100):
        if not left():
            break
        await asyncio.sleep(0.1)
    assert not left()


async def test_asyncio_open_and_send_have_time_limits(aclient):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        async with AsyncClient(f"127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.2) as stuck:
            with pytest.raises(errors.TimedOut, match=r"nothing within 0\.2 s"):
                await stuck.open(TAGGER)
    async with await aclient.open(TAGGER) as stream:
        with pytest.raises(errors.TimedOut, match="read its updates"):
            await stream.send(["dog" * 300] * 100, timeout_s=0.2)


class Relay:
    """A TCP balancer in front of one server. Each connection stands for a replica. The first
    `refusals` are closed at once, and the first `victims` that get a marked request die or freeze."""

    MARK = "poison"

    def __init__(self, target, *, victims=0, refusals=0, freeze=False):
        host, port = target.split(":")
        self.target, self.victims, self.refusals, self.freeze = (
            (host, int(port)),
            victims,
            refusals,
            freeze,
        )
        self.marked, self.sockets = 0, [socket.create_server(("127.0.0.1", 0))]
        self.address = f"127.0.0.1:{self.sockets[0].getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while near := self.sockets[0].accept()[0]:
                self.refusals -= 1
                if self.refusals >= 0:
                    near.close()
                    continue
                far = socket.create_connection(self.target)
                self.sockets += near, far
                for ends in (near, far, True), (far, near, False):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink, inspect):
        with suppress(OSError):
            while data := source.recv(65536):
                if inspect and self.MARK.encode() in data:
                    self.marked += 1
                    if self.marked <= self.victims:
                        return self.freeze or source.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)
        return None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for one in self.sockets:
            with one, suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)


async def predict(kind, address, text):
    """Through either client, with a limit well under the minute that gRPC waits for a ping."""
    if kind is AsyncClient:
        async with AsyncClient(address, timeout_s=25) as client:
            return await client.predict(TAGGER, text)
    with Client(address, timeout_s=25) as client:
        return await asyncio.to_thread(client.predict, TAGGER, text)


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_a_call_that_kills_servers_reaches_two(address, kind):
    with Relay(address, victims=100) as relay:
        with pytest.raises(errors.Unavailable) as caught:
            await predict(kind, relay.address, Relay.MARK)
        assert relay.marked == 2
        assert "lost two servers" in str(caught.value)
    for trouble in {"victims": 1}, {"refusals": 3}:
        with Relay(address, **trouble) as relay:
            assert (await predict(kind, relay.address, Relay.MARK)).tokens


class Scripted:
    """Our handlers around a `Predict` that takes each of `script` in turn, and then answers: an
    error to raise, or seconds to work."""

    def __init__(self, *script):
        self.script, self.calls = list(script), 0
        self.handlers = Handlers(service.SERVICE, Access(), None)
        self.handlers.unary("Predict", pb.PredictRequest, self.predict)

    async def predict(self, _):
        self.calls += 1
        step = self.script.pop(0) if self.script else 0
        if isinstance(step, Exception):
            raise step
        await asyncio.sleep(step)
        return pb.PredictResponse(results=[{}])

    async def serve(self, kind):
        server = grpc.aio.server(options=[("grpc.http2.max_ping_strikes", 0)])
        server.add_generic_rpc_handlers([self.handlers.generic()])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        try:
            await predict(kind, f"127.0.0.1:{port}", "text")
        finally:
            await server.stop(None)
        return self.calls


@pytest.mark.parametrize("kind", [Client, AsyncClient])
async def test_refusals_by_draining_servers_are_not_counted(kind):
    draining = [errors.Unavailable("the server is shutting down")] * 4
    assert await Scripted(*draining).serve(kind) == 5


async def test_predict_leaves_a_frozen_server_and_waits_for_a_slow_one(address):
    async def frozen(kind):
        with Relay(address, victims=1, freeze=True) as relay:
            await predict(kind, relay.address, Relay.MARK)
            return relay.marked

    kinds = Client, AsyncClient
    slow = [Scripted(8.5).serve(kind) for kind in kinds]
    assert await asyncio.gather(*map(frozen, kinds), *slow) == [2, 2, 1, 1]


async def test_an_error_has_the_index_of_its_input(client, aclient, models):
    too_long = ["x" * 2000]
    for bad in too_long, "\ud800", [*too_long, *["streamed"] * 30_000]:
        inputs = [*["good"] * 600, bad, "good"]
        for predictor in client, aclient, Local(models, device="cpu"):
            with pytest.raises(errors.RecurraError) as caught:
                results = predictor.predict_many(TAGGER, inputs)
                await results
            assert caught.value.index == 600
            assert str(caught.value) == f"input 601: {caught.value.detail}"
            assert not caught.value.detail.startswith("input")
    with pytest.raises(errors.UnknownModel) as caught:
        client.predict("nope", "text")
    assert caught.value.index is None


def test_a_message_over_the_limit_is_too_large_and_not_a_full_server(client):
    with pytest.raises(errors.TooLarge, match="a message may hold"):
        client.model("m" * 5_000_000)


def test_eval_names_the_file_of_a_bad_example(address, tmp_path):
    file = tmp_path / "test.conllu"
    row = "1\t{}\t_\tNOUN\t_\t_\t0\troot\t_\t_\n\n"
    file.write_text(row.format("dog") * 600 + row.format("x" * 2000))
    done = recurra("eval", TAGGER, file, "--server", address, check=False)
    assert f"error: {file}: input 601: a word has" in done.stderr


@pytest.mark.parametrize("remote", [False, True])
def test_predict_answers_up_to_a_bad_input_and_names_it(models, address, tmp_path, remote):
    where = ["--server", address] if remote else ["--models", models]
    good, mixed = tmp_path / "good.txt", tmp_path / "mixed.txt"
    good.write_text("(a b)\n" * 7)
    mixed.write_text("(a b)\n" * 1299 + "(a b\n" + "(a b)\n" * 3 + "(a\n")
    done = recurra("predict", "tree", good, mixed, *where, check=False)
    assert len(done.stdout.splitlines()) == 7 + 1299
    assert f"error: {mixed}:1300: " in done.stderr


def test_the_base_install_needs_nothing_that_windows_lacks(address):
    windows = {"sys_platform": "win32", "platform_system": "Windows", "os_name": "nt"}
    needs = map(
        Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    assert "uvloop" not in [
        one.name for one in needs if not one.marker or one.marker.evaluate(windows)
    ]

    code = """
import asyncio, os, socket, subprocess, sys  # the standard library chooses by itself
for name in "uvloop fcntl termios resource pwd grp tty pty".split():
    sys.modules[name] = None
del os.fork, os.register_at_fork, socket.SO_REUSEPORT
import recurra.client, recurra.client.load
from recurra import tasks
from recurra.cli.main import main
for task in tasks.names():
    tasks.get(task)
sys.platform = "win32" if sys.argv[1] == "bench" else sys.platform
main()
"""
    text = ROOT / "README.md"
    assert (
        "items/s"
        in python(
            code, "bench", TAGGER, text, "--server", address, "--seconds", 0.1, "--streams", 1
        )[0]
    )
    command = [
        sys.executable,
        "-c",
        code,
        "console",
        "--listen",
        "127.0.0.1:0",
        "--server",
        address,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:
        try:
            with urllib.request.urlopen(console.stdout.readline().split()[-1]) as page:
                assert page.status == 200
        finally:
            console.terminate()
