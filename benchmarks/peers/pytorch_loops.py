"""The peers for classes and generation: batched PyTorch loops over a stored model's own weights.

They run in-process, from text to answer, in float32 and in bfloat16.
"""

import copy
import time
from itertools import cycle, islice

import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence

from recurra.tasks.classify.recipe import ClassifyRecipe
from recurra.tasks.generate import codec, network
from recurra.tasks.generate.recipe import GenerateRecipe
from recurra.text import segmentation
from recurra.text.subwords import END
from recurra.trainables.pooling_network import ClassifyNetwork
from recurra.trainables.word_input import WordInput
from recurra.training.plan import WEIGHTS_FILE


class _Loop:
    def rates(self, texts, batch, seconds):
        torch.set_num_threads(1)
        rates = {}
        for name, kind in ("float32", torch.float32), ("bfloat16", torch.bfloat16):
            model, source, done = copy.deepcopy(self.network).to(kind).eval(), cycle(texts), 0
            with torch.inference_mode():
                started = time.perf_counter()
                while time.perf_counter() - started < seconds / 3:  # it tunes itself to each shape
                    self.answer(model, list(islice(source, batch)))
                started = time.perf_counter()
                while (elapsed := time.perf_counter() - started) < seconds:
                    done += len(self.answer(model, list(islice(source, batch))))
            rates[f"PyTorch, {name}"] = done / elapsed
        return rates


class Classifying(_Loop):
    """Classifies a batch of texts with a stored classifier's weights."""

    def __init__(self, bundle):
        recipe = ClassifyRecipe(**bundle.manifest.recipe)
        words = WordInput(recipe, ["a"], [], bundle.files)
        self.codec = codec = words.codec
        self.network = ClassifyNetwork(recipe, words.embedding, codec.width, len(codec.labels))
        self.network.load_state_dict(safetensors.torch.load(bundle.files[WEIGHTS_FILE]))

    def answer(self, model, texts):
        split = list(map(segmentation.words_of, texts))
        lengths = list(map(len, split))
        features = torch.tensor(self.codec.encode([word for words in split for word in words]))
        x = model.embed(pad_sequence(torch.split(features, lengths)))
        shares = model.logits(x, torch.tensor(lengths)).float().softmax(1)
        return list(zip(self.codec.decode(shares.argmax(1)), shares.tolist(), strict=True))


class Sampling(_Loop):
    """Samples `tokens` tokens after each of a batch of prompts, which must be equally long."""

    def __init__(self, bundle, tokens):
        self.codec, self.tokens = codec.load(bundle.files), tokens
        recipe = GenerateRecipe(**bundle.manifest.recipe)
        self.network = network.make_network(recipe, len(self.codec.names))
        weights = safetensors.torch.load(bundle.files[WEIGHTS_FILE])
        self.network.load_state_dict({k[2:]: v for k, v in weights.items() if k.startswith("0.")})

    def answer(self, model, prompts):
        ids = torch.tensor([[END, *self.codec.encode(prompt)] for prompt in prompts]).T
        weight, bias, chosen = model.head.weight, model.head.bias, []
        state = weight.new_zeros(len(prompts), model.state_size)
        for _ in range(self.tokens):
            y, state = model(ids, state, None)
            totals = torch.addmm(bias, y[-1], weight.T).float().softmax(1).cumsum(1)
            # This is several times faster than torch.multinomial.
            ids = torch.searchsorted(totals, torch.rand(len(prompts), 1) * totals[:, -1:]).T
            chosen.append(ids)
        rows = torch.cat(chosen).T.tolist()
        return [b"".join([self.codec.token_bytes[i] for i in row]).decode() for row in rows]
