"""Trains a captioner. The frozen encoder runs once on each image, as the graph that is served."""

import tempfile
from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import torch
from torch import Tensor

from recurra.core.errors import BadInput, RecurraError
from recurra.export.spec import GraphSpec
from recurra.kinds.image import Image
from recurra.metrics.bleu import BLEU, caption_scores
from recurra.nn.attention import Memory
from recurra.nn.batching import shuffled_batches
from recurra.runtime.device import Device
from recurra.runtime.session import Graph
from recurra.tasks.caption import data
from recurra.tasks.caption.network import CaptionNetwork
from recurra.tasks.caption.pixels import opened, pixels
from recurra.tasks.caption.recipe import VISION_FILE, CaptionRecipe
from recurra.text.subwords import END, TARGET_FILE
from recurra.trainables.pretrained import init_word_embedding
from recurra.trainables.seq2seq import greedy, padded, target_loss, target_vocabulary

_MAX_DEV_IMAGES = 1000  # for choosing the epoch; the published score takes them all


class CaptionTraining:
    """The `Trainable` of a captioner."""

    dev_metric = BLEU

    def __init__(
        self,
        recipe: CaptionRecipe,
        train: Sequence[data.Example],
        dev: Sequence[data.Example],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe, self._dev = recipe, dev[:_MAX_DEV_IMAGES]
        for one in (*train, *dev):  # so that a bad file is found before any long work
            _read_pixels(one.path, 0)
        captions = [caption for one in train for caption in one.captions]
        if base:
            self._vision = base[VISION_FILE]
        else:
            from recurra.tasks.caption.vision import export_vision

            self._vision = export_vision(recipe)
        self.target = target_vocabulary(recipe, captions, base)
        encoded = [list(map(self.target.encode, one.captions)) for one in train]
        longest = recipe.max_sentence_pieces
        self._captions = [[[*ids, END] for ids in own if len(ids) < longest] for own in encoded]
        self._rows = [row for row, own in enumerate(self._captions) if own]
        if not self._rows:
            raise BadInput("every caption is longer than max_sentence_pieces; raise it")
        self._features = self._extract_features([one.path for one in (*train, *self._dev)])
        _, patches, width = self._features.shape
        self.network = CaptionNetwork(recipe, patches, width, self.target.size)
        long = len(captions) - sum(map(len, self._captions))
        self.summary = (
            f"{len(captions):,} captions in {self.target.size:,} subwords, {long:,} left out as "
            f"longer than max_sentence_pieces; {patches} vectors of {width} for each image"
        )
        table, words = self.network.decoder.embedding.table, self.target.words()
        self.summary += init_word_embedding(table, words, recipe.vectors, recipe, bool(base))

    def _extract_features(self, paths: Sequence[str]) -> np.ndarray:
        """Run the frozen encoder on each image, and return [images, patches, width].

        The array is in a temporary file, since it may be larger than memory.
        """
        size, device = self._recipe.image_size, Device(threads=torch.get_num_threads())
        vision = Graph(onnx.load_from_string(self._vision), device)
        if vision.input_shapes["x"][0] != size:
            raise BadInput("fine-tuning keeps the model's encoder, and so its image_size")
        with tempfile.TemporaryFile() as file:
            for path in paths:
                (y,) = vision.run(["y"], {"x": _read_pixels(path, size).astype(np.float32)})
                file.write(y.clip(-6e4, 6e4).astype(np.float16).tobytes())
            file.flush()
            return np.memmap(file, np.float16, "r", shape=(len(paths), *y.shape))

    def batches(self, rng: np.random.Generator) -> list[list[int]]:
        sizes = [len(self._captions[row]) for row in self._rows]
        return shuffled_batches(self._rows, sizes, self._recipe.batch_captions, rng)

    def _encode(
        self, rows: Sequence[int], counts: Sequence[int], device: torch.device
    ) -> tuple[Tensor, Memory | None]:
        """Return the decoder's initial state and memory for the images `rows`, each `counts`
        times."""
        x = torch.tensor(self._features[list(rows)], device=device).float().transpose(0, 1)
        return self.network.encode(x, torch.repeat_interleave(torch.tensor(counts, device=device)))

    def loss(self, batch: Sequence[int], device: torch.device) -> Tensor:
        state, memory = self._encode(batch, [len(self._captions[row]) for row in batch], device)
        targets, _ = padded([ids for row in batch for ids in self._captions[row]], device)
        return target_loss(self.network.decoder, state, memory, targets, self._recipe)

    def dev_score(self, device: torch.device) -> float:
        """Return BLEU under greedy search."""
        texts: list[str] = []
        for start in range(len(self._captions), len(self._features), 100):
            rows = range(start, min(start + 100, len(self._features)))
            state, memory = self._encode(rows, [1] * len(rows), device)
            found = greedy(self.network.decoder, state, memory, self._recipe.max_sentence_pieces)
            texts += map(self.target.decode, found)
        return float(caption_scores(texts, [one.captions for one in self._dev])["bleu"])

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {VISION_FILE: self._vision, TARGET_FILE: self.target.data}


def _read_pixels(path: str, size: int) -> np.ndarray:
    """Decode an image file, naming it in any error. With a size of 0, only check its header."""
    file = Image.read(path)
    try:
        image = opened(file.data)
        return pixels(image, size) if size else np.empty(0)
    except RecurraError as error:
        raise type(error)(f"{path}: {error}") from None
