"""Entities, classes and language models: shipped recipes on public sets, and speed against PyTorch.

`--corpora` holds these files, gzipped. A model is trained once, into the work folder.

    uner-chinese-gsdsimp/zh_gsdsimp-ud-{train,dev,test}.iob2
    wnut17/{wnut17train.conll,emerging.dev.conll,emerging.test.annotated}
    trec/{train_5500,TREC_10}.label
    sst/{train,dev,test}.txt
    ptb/ptb.{train,valid,test}.txt
"""

import subprocess
import sys
from contextlib import AsyncExitStack
from functools import cache, partial
from itertools import count

from benchmarks.data import text as text_data
from benchmarks.peers import crfsuite_tagger, pytorch_loops
from benchmarks.processes import CLIENT_CORE, SERVER_CORE, pin, recurra_server
from benchmarks.rounds import medians, run_async
from recurra import tasks
from recurra.catalog.local import Local
from recurra.client import AsyncClient, Decoding, load
from recurra.store.store import Store

IN_FLIGHT, PROMPT_WORDS, WRITTEN = 64, 5, 50


@cache
def _runs(corpora, work):
    """Return each model's task, recipe, and train, dev and test files."""
    text_data.write(corpora / "trec", corpora / "sst", work)
    splits = "train", "dev", "test"
    wnut = "wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"
    zh = [corpora / f"uner-chinese-gsdsimp/zh_gsdsimp-ud-{split}.iob2.gz" for split in splits]
    ptb = [corpora / f"ptb/ptb.{split}.txt.gz" for split in ("train", "valid", "test")]
    sst = [work / f"sst-{split}.jsonl" for split in splits]
    return {
        "zh": ("tag", "entities", *zh),
        "wnut": ("tag", "entities", *(corpora / f"wnut17/{name}.gz" for name in wnut)),
        "trec": ("classify", "trec", work / "trec-train.jsonl", None, work / "trec-test.jsonl"),
        "sst": ("classify", "sst", work / "sst-phrases.jsonl", *sst[1:]),
        "sst-sentences": ("classify", "default", *sst),
        "ptb": ("generate", "ptb", *ptb),
    }


def trained(options, name):
    """Train the model if it is missing, and return its task's data module and a reader for each
    file."""
    task, recipe, *files = _runs(options.corpora, options.work)[name]
    store, data = options.work / "text-models", tasks.get(task)
    if not (store / name / "live").exists():
        command = ["train", task, "--recipe", recipe, "--name", name, "--models", store]
        command += ["--train", files[0], *["--dev", files[1]] * bool(files[1])]
        subprocess.run(
            [sys.executable, "-m", "recurra.cli", *command], check=True, stdout=sys.stderr
        )
    return data, [partial(data.read_examples, str(file), data.recipe_class()) for file in files]


def _scores(options, name):
    data, (*_, test) = trained(options, name)
    local = Local(options.work / "text-models", device="cpu")
    return data.evaluate(test(), partial(local.predict_many, name))


def entities(options):
    """Compare the entity taggers' F1 with CRFsuite's."""
    report = {}
    for name in ("zh", "wnut"):
        _, peer = crfsuite_tagger.entity_f1(*(read() for read in trained(options, name)[1]))
        report[name] = {"CRFsuite's f1": peer} | _scores(options, name)
    return {"Entities": report}


def accuracy(options):
    """Score the classifiers and the language model on their test sets."""
    classes = {name: _scores(options, name) for name in ("trec", "sst", "sst-sentences")}
    return {"Classes": classes, "Language model": {"ptb": _scores(options, "ptb")}}


def _served(address, name, texts, seconds, settings):
    """Measure texts a second with `IN_FLIGHT` at once, on the client's streams and by `Predict`."""
    pieces = [([text], True) for text in texts]

    async def streams(client, number):
        writes = name == "ptb"
        stream = await client.open(name, finals_only=not writes, decoding=settings(number))

        async def exchange(texts, _):
            await stream.send(texts[0])
            await stream.flush()
            while stream.pending:
                await stream.receive()

        return exchange

    async def calls(client, number):
        decoding = settings(number)
        return lambda texts, _: client.predict(name, texts[0], decoding=decoding)

    async def rate(way):
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(AsyncClient(address))
            exchanges = [await way(client, number) for number in range(IN_FLIGHT)]
            return (await load.measure(exchanges, pieces, seconds)).items_per_s

    return {
        "Recurra, streams": run_async(rate(streams)),
        "Recurra, Predict": run_async(rate(calls)),
    }


def speed(options):
    """Compare the throughput of classification and generation with batched PyTorch loops."""
    store, sides = options.work / "text-models", {}

    def both(address, name, texts, loop, settings, scale):
        pin(SERVER_CORE)
        rates = loop.rates(texts, IN_FLIGHT, options.seconds)
        pin(CLIENT_CORE)
        rates |= _served(address, name, texts, options.seconds * (1 + (scale > 1)), settings)
        return {side: rate * scale for side, rate in rates.items()}

    tests = {name: trained(options, name)[1][-1]() for name in ("trec", "sst", "ptb")}
    with recurra_server(store) as (address, _):
        for name in ("trec", "sst"):
            loop = pytorch_loops.Classifying(Store(store).read(name, 1))
            texts = [example.text for example in tests[name]]
            sides[f"{name}, texts a second"] = partial(
                both, address, name, texts, loop, lambda _: Decoding(), 1
            )
        lines = [line.split() for line in "".join(tests["ptb"]).splitlines()]
        prompts = [" ".join(words[:PROMPT_WORDS]) for words in lines if words[PROMPT_WORDS:]]
        loop, seeds = pytorch_loops.Sampling(Store(store).read("ptb", 1), WRITTEN), count()
        sides["ptb, tokens a second"] = partial(
            both,
            address,
            "ptb",
            prompts,
            loop,
            lambda _: Decoding(max_tokens=WRITTEN, seed=next(seeds)),
            WRITTEN,
        )
        return {f"{IN_FLIGHT} in flight": medians(options.rounds, sides)}
