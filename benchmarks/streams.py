"""Live streams of the reference model: Recurra against Triton, each on one core."""

from array import array
from contextlib import AsyncExitStack, ExitStack
from functools import partial

from benchmarks import reference, sockets
from benchmarks.peers import triton
from benchmarks.processes import cpu_seconds, free_port, recurra_server
from benchmarks.rounds import medians, run_async
from recurra.client import Client, load
from recurra.text.word_features import FILE, WordCodec

CURVE = (1, 4, 16, 64, 256, 1024)


def measure(connect, pid, pieces, seconds, size=len):
    """Load a server for `seconds`, and return its throughput, latency and CPU time an item.

    `connect` opens the streams on an exit stack, and returns a function for each that sends a chunk
    and awaits its answer. `pid` is the server's process id, or None if that is unknown.
    """

    async def run():
        async with AsyncExitStack() as stack:
            exchanges = await connect(stack)
            return await load.measure(exchanges, pieces, seconds, note_cpu, size)

    def note_cpu():
        cpu.append(pid and cpu_seconds(pid))

    cpu = []
    result = run_async(run())
    figures = {key: getattr(result, key) for key in ("items_per_s", "p50_ms", "p99_ms")}
    return {**figures, "cpu_us": pid and 1e6 * (cpu[1] - cpu[0]) / result.items}


def _check_same_labels(ours, theirs, codec):
    """Exit unless Recurra and Triton give the same labels, which shows that they do the same
    work."""
    words = reference.text(200)

    async def ask():
        async with AsyncExitStack() as stack:
            (exchange,) = await triton.exchanges(stack, theirs, codec, 1)
            return [label for word in words for label in array("q", await exchange([word], False))]

    with Client(ours) as client:
        tokens = client.predict(reference.NAME, [reference.WORDS[0], *words]).tokens[1:]
    if [token.label for token in tokens] != [codec.labels[label] for label in run_async(ask())]:
        raise SystemExit("Recurra and Triton disagree on the reference model")


def run(options):
    """Tabulate both servers' throughput and latency, by size of chunk and number of streams."""
    store, repository = options.work / "models", options.work / "triton"
    bundle = reference.publish(store)
    triton.write_repository(repository, bundle)
    codec, words = WordCodec.from_bytes(bundle.files[FILE]), [reference.text()]
    single, mixed = load.cut(words, 1, 1, False), load.cut(words, 1, 15, False)

    with ExitStack() as stack:
        http = f"127.0.0.1:{free_port()}"
        ours, our_pid = stack.enter_context(recurra_server(store, "--http", http))
        theirs, their_pid = options.triton, options.triton_pid
        if theirs is None:
            theirs, their_pid = stack.enter_context(triton.server(options.peers, repository))
        _check_same_labels(ours, theirs, codec)

        def recurra(way, **settings):
            return lambda pieces, count, seconds: measure(
                lambda stack: load.WAYS[way](stack, ours, reference.NAME, count, **settings),
                our_pid,
                pieces,
                seconds,
            )

        def websocket(**settings):
            return lambda pieces, count, seconds: measure(
                lambda stack: sockets.exchanges(stack, http, reference.NAME, count, **settings),
                our_pid,
                pieces,
                seconds,
            )

        def triton_python(pieces, count, seconds):
            return measure(
                lambda stack: triton.exchanges(stack, theirs, codec, count),
                their_pid,
                pieces,
                seconds,
            )

        def triton_native(pieces, count, seconds):
            chunks = [codec.encode(words).ravel().tolist() for words, _ in pieces[:20_000]]
            return triton.perf_analyzer(options.peers, theirs, their_pid, chunks, count, seconds)

        sides = {
            "Recurra, client": recurra("multiplex"),
            "Recurra, client, no checkpoints": recurra("multiplex", resume_timeout_s=0),
            "Recurra, StreamText": recurra("calls"),
            "Recurra, WebSocket": websocket(),
            "Recurra, WebSocket, resumable": websocket(resumable=True),
            "Triton, Python stubs": triton_python,
            "Triton, perf_analyzer": triton_native,
        }

        def case(pieces, count, rounds, seconds):
            return medians(
                rounds,
                {name: partial(side, pieces, count, seconds) for name, side in sides.items()},
            )

        return {
            "1 token, 256 streams": case(single, 256, options.rounds, options.seconds),
            "1 to 15 tokens, 256 streams": case(mixed, 256, options.rounds, options.seconds),
            "1 token, 1 stream": case(single, 1, options.rounds, options.seconds),
            "curve": {
                count: case(single, count, 1, options.seconds / 2)
                for count in CURVE
                if options.plot
            },
        }
