"""Times Joey NMT's recurrent model on random weights. Runs in Joey's own environment.

joey_translator.py search|train PIECES LENGTH BEAM BATCH
"""

import json
import logging
import sys
import time
from types import SimpleNamespace

import torch
from joeynmt.batch import Batch
from joeynmt.model import build_model
from joeynmt.search import search
from joeynmt.vocabulary import Vocabulary

logging.disable(logging.INFO)
torch.set_num_threads(1)
torch.manual_seed(0)
job, (pieces, length, beam, batch_size) = sys.argv[1], map(int, sys.argv[2:])

specials = {"unk": "<unk>", "pad": "<pad>", "bos": "<s>", "eos": "</s>"}
symbols = SimpleNamespace(
    **{f"{name}_token": token for name, token in specials.items()},
    **{f"{name}_id": number for number, name in enumerate(specials)},
    sep_token=None,
    lang_tags=[],
)
vocabulary = Vocabulary([str(number) for number in range(pieces - 4)], symbols)
side = {
    "type": "recurrent",
    "rnn_type": "lstm",
    "hidden_size": 512,
    "num_layers": 1,
    "embeddings": {"embedding_dim": 256, "dropout": 0.25},
}
decoder = {**side, "attention": "luong", "hidden_dropout": 0.25, "init_hidden": "bridge"}
model = build_model(
    {"encoder": {**side, "bidirectional": True}, "decoder": decoder}, vocabulary, vocabulary
)


def batch(size):
    source, target = (
        torch.randint(4, pieces, (size, length)),
        torch.randint(4, pieces, (size, length + 1)),
    )
    target[:, -1] = symbols.eos_id
    lengths, cpu = torch.full((size,), length), torch.device("cpu")
    training = job == "train"
    return Batch(
        source,
        lengths,
        None,
        target if training else None,
        None,
        torch.arange(size),
        cpu,
        1,
        3,
        training,
    )


def best_rate(work, items, repeats):
    """Return the rate in float32 or in bfloat16, whichever is faster on this machine."""
    rates = []
    for enabled in (False, True):
        autocast = {"device_type": "cpu", "dtype": torch.bfloat16, "enabled": enabled}
        try:
            work(autocast)
        except (RuntimeError, TypeError) as error:
            if not enabled:
                raise
            print(f"Joey cannot {job} in bfloat16: {error}", file=sys.stderr)
            continue
        started = time.perf_counter()
        for _ in range(repeats):
            work(autocast)
        rates.append(items * repeats / (time.perf_counter() - started))
    return max(rates)


def searching(size):
    def work(autocast):
        with torch.no_grad():
            ids, *_ = search(
                model, batch(size), length, beam, 1.0, min_output_length=length, autocast=autocast
            )
        assert ids.shape[1] >= length

    return work


def train(autocast):
    with torch.autocast(**autocast):
        loss, *_ = model(return_type="loss", **vars(batch(batch_size)))
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


report = {"million parameters": sum(parameter.numel() for parameter in model.parameters()) / 1e6}
if job == "search":
    model.eval()
    report["one at a time"] = best_rate(searching(1), 1, 20)
    report[f"{batch_size} at once"] = best_rate(searching(batch_size), batch_size, 2)
else:
    model.loss_function = ("crossentropy", 0.1)
    optimizer = torch.optim.Adam(model.parameters())
    report["tokens a second"] = best_rate(train, batch_size * length, 3)
print(json.dumps(report))
