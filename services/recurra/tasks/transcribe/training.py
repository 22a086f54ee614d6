"""Training a recogniser: batches, the CTC loss and the dev score."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import ctc_loss, pad
from torch.nn.utils.rnn import pad_sequence

from recurra.audio import codec, ngram
from recurra.audio.codec import FRAME_HOPS, STEP_HOPS, STEP_S, SpeechCodec
from recurra.core.errors import BadInput
from recurra.export.spec import GraphSpec
from recurra.metrics.likelihood import WORD_PROBABILITY
from recurra.nn.batching import length_buckets
from recurra.runtime.session import Array
from recurra.tasks.transcribe.augment import Augmenter, Label, Row, lay_out
from recurra.tasks.transcribe.clips import ClipAudio
from recurra.tasks.transcribe.data import Clip
from recurra.tasks.transcribe.network import SpeechNetwork
from recurra.tasks.transcribe.recipe import TranscribeRecipe
from recurra.text.spacing import words_of

_WORD_CLASSES = 1000  # the commonest words; all others share one class
_MAX_DEV_CLIPS = 1000  # for choosing the epoch; the published score takes them all
_CARRIED_ROWS = 64
_FRESH_PROBABILITY = 0.4


class _TrainingNetwork(nn.Module):
    """The network, with the auxiliary word classifier and the buffers that training needs."""

    carried: Tensor
    word_starts: Tensor

    def __init__(self, recipe: TranscribeRecipe, speech_codec: SpeechCodec, words: int) -> None:
        super().__init__()
        self.speech = SpeechNetwork(recipe, speech_codec)
        self.word_head = nn.Linear(recipe.hidden, min(len(speech_codec.words), _WORD_CLASSES) + 2)
        # Rows start from states that earlier rows ended in, so the network learns to run for
        # hours. As buffers, these and the splicer's word boundaries are in every checkpoint.
        self.register_buffer("carried", torch.zeros(_CARRIED_ROWS, self.speech.recurrent_size))
        self.register_buffer("word_starts", torch.zeros(words, dtype=torch.int16))


class TranscribeTraining:
    """A recogniser with its training data, as the training loop drives it."""

    dev_metric = WORD_PROBABILITY

    def __init__(
        self,
        recipe: TranscribeRecipe,
        train: Sequence[Clip],
        dev: Sequence[Clip],
        base: Mapping[str, bytes] | None = None,
    ):
        self._recipe = recipe
        kept = [clip for clip in train if clip.seconds <= recipe.max_clip_s]
        if not kept:
            raise BadInput("every training clip is longer than max_clip_s; cut them, or raise it")
        self._words = [words_of(clip.text) for clip in kept]
        if not any(self._words):
            raise BadInput("the training transcripts hold no words")
        wide = sum(clip.rate >= 16_000 for clip in kept) >= 0.9 * len(kept)
        rate = recipe.sample_rate or (16_000 if wide else 8000)
        words = chain.from_iterable(self._words)
        if base:
            self.codec = SpeechCodec.from_bytes(base[codec.FILE]).with_words(words)
        else:
            self.codec = SpeechCodec.fit(words, rate)
        hop, vocabulary = self.codec.hop, self.codec.words
        self._language = ngram.count(self._words, base[ngram.FILE] if base else b"{}")
        self._classes = {word: n for n, word in enumerate(vocabulary[:_WORD_CLASSES], 2)}
        self._seconds = np.array([clip.seconds for clip in kept])
        self._augmenter = Augmenter(ClipAudio(kept, hop), self._words, hop, recipe)
        self._dev = dev[:_MAX_DEV_CLIPS]
        self._dev_audio = ClipAudio(self._dev, hop)
        self.network = _TrainingNetwork(recipe, self.codec, self._augmenter.splicer.size)
        self.summary = (
            f"{self._seconds.sum() / 60:,.1f} minutes, heard at {self.codec.sample_rate} Hz; "
            f"{len(vocabulary):,} distinct words; "
            f"{len(train) - len(kept):,} clips left out as longer than max_clip_s"
        )

    def batches(self, rng: np.random.Generator) -> list[list[Row]]:
        return lay_out(self._seconds, self.codec.hop, self._recipe, rng)

    def loss(self, batch: list[Row], device: torch.device) -> Tensor:
        """Return the CTC loss over units, plus the weighted one over words, for each word."""
        recipe, trained = self._recipe, self.network
        waves, labels = self._augmenter.waves(batch, trained.word_starts)
        y = self._encode(torch.from_numpy(waves).to(device))
        scores = trained.speech.logits(y)[recipe.lookahead :].float().log_softmax(-1)
        # The auxiliary word-level loss reads the hidden sequence before the `review` layer delays
        # it. That pins the spikes there, so the network cannot learn to cancel the delay.
        y = y[recipe.lookahead - trained.speech.review_steps :][: len(scores)]
        # Each clip's words must come out in its own stretch of the row, and none in a pause.
        stretches, transcripts = [], []
        for row, (placed, length, _) in enumerate(batch):
            ends = [one.start + one.steps for one in placed]
            for start, end in zip([0, *ends], [*ends, length], strict=True):
                steps = torch.arange(start, max(end, start + 1)).clamp(max=len(y) - 1)
                stretches.append(steps * y.shape[1] + row)
            transcripts += [*(one.words for one in labels[row]), []]
        indices, lengths = pad_sequence(stretches).to(device), list(map(len, stretches))
        total = _ctc(scores, indices, lengths, list(map(self._units, transcripts)))
        if recipe.splicing:
            self._align_words(batch, labels, scores.argmax(-1).cpu().numpy())
        if recipe.word_loss:
            words = [[self._classes.get(word, 1) for word in one] for one in transcripts]
            word_scores = trained.word_head(y).float().log_softmax(-1)
            total += recipe.word_loss * _ctc(word_scores, indices, lengths, words)
        return total / max(1, sum(map(len, transcripts)))

    def _align_words(self, batch: list[Row], labels: list[list[Label]], best: Array) -> None:
        """Give the splicer the spike times of each clip whose greedy path, `best`, is correct."""
        for row, contents, units in zip(batch, labels, best.T, strict=True):
            spikes, since = np.flatnonzero((units != np.r_[0, units[:-1]]) & (units > 0)), 0
            for placement, (words, offset) in zip(row.clips, contents, strict=True):
                clip, speed_hop, start, steps = placement
                own, since = spikes[(spikes >= since) & (spikes < start + steps)], start + steps
                if offset is not None and words[1:] and units[own].tolist() == self._units(words):
                    firsts = own[[chr(unit) in self.codec.word_starts for unit in units[own]]]
                    hops = (firsts * STEP_HOPS - offset) * speed_hop // self.codec.hop
                    self._augmenter.splicer.align(self.network.word_starts, clip, hops)

    def _encode(self, waves: Tensor) -> Tensor:
        """Run the network on augmented features, giving [steps and look-ahead, rows, hidden]."""
        trained, augmenter, rows = self.network, self._augmenter, len(waves)
        features, device = trained.speech.features, waves.device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            power = features.power(self._frames(waves))
            x = _by_step(augmenter.masked(features.compress(augmenter.equalised(power))))
        state = trained.carried[torch.arange(rows) % _CARRIED_ROWS]
        state = state * (torch.rand(rows, 1, device=device) > _FRESH_PROBABILITY)
        y, state = trained.speech.forward(x, state, torch.full((rows,), len(x), device=device))
        trained.carried = torch.cat([state.detach().float(), trained.carried])[:_CARRIED_ROWS]
        return y

    def dev_score(self, device: torch.device) -> float:
        """Return the geometric mean probability of a word of the dev transcripts, in percent."""
        loss, count = 0.0, 0
        steps = np.array([math.ceil(clip.seconds / STEP_S) + 1 for clip in self._dev])
        for rows in length_buckets(steps, 6000, np.random.default_rng(0)):
            waves = pad_sequence([torch.tensor(self._dev_audio[row]) for row in rows], True)
            logits = self.logits(waves.to(device), torch.tensor(steps[rows]).to(device))
            indices = torch.arange(len(logits) * len(rows), device=device).view(-1, len(rows))
            transcripts = [words_of(self._dev[row].text) for row in rows]
            units = list(map(self._units, transcripts))
            loss += float(_ctc(logits.log_softmax(-1), indices, steps[rows].tolist(), units))
            count += sum(map(len, transcripts))
        return 100 * math.exp(-loss / max(1, count))

    def logits(self, waves: Tensor, steps: Tensor) -> Tensor:
        """Return [steps, rows, units] for waves that are padded and run as served streams are."""
        speech, hop, lengths = self.network.speech, self.codec.hop, steps + self._recipe.lookahead
        after = int(lengths.max()) * STEP_HOPS * hop - waves.shape[1]
        (x,) = speech.features(self._frames(pad(waves, ((FRAME_HOPS - 1) * hop, after))))
        y, _ = speech(_by_step(x), x.new_zeros(len(waves), speech.recurrent_size), lengths)
        return speech.logits(y)[self._recipe.lookahead :]

    def graphs(self) -> dict[str, GraphSpec]:
        return self.network.speech.graphs()

    def codec_files(self) -> dict[str, bytes]:
        return {codec.FILE: self.codec.to_bytes(), ngram.FILE: self._language}

    def _frames(self, waves: Tensor) -> Tensor:
        return waves.unfold(1, FRAME_HOPS * self.codec.hop, self.codec.hop)

    def _units(self, words: list[str]) -> list[int]:
        """Return the CTC targets of some words, leaving out any that cannot be spelled."""
        return [ord(unit) for word in words for unit in self.codec.spell(word) or ""]


def _by_step(features: Tensor) -> Tensor:
    # [rows, frames, width] -> [steps, rows, STEP_HOPS * width]
    return features.view(len(features), -1, STEP_HOPS * features.shape[2]).transpose(0, 1)


def _ctc(scores: Tensor, indices: Tensor, lengths: list[int], targets: list[list[int]]) -> Tensor:
    """Return the summed CTC loss of several stretches of `scores`, which is [steps, rows, classes].

    `indices` is [time, targets], and picks each stretch's steps from the first two axes, flattened.
    """
    scores = scores.flatten(0, 1).index_select(0, indices.flatten())
    return ctc_loss(
        scores.view(*indices.shape, -1),
        torch.tensor(list(chain.from_iterable(targets)), dtype=torch.long, device=scores.device),
        torch.tensor(lengths),
        torch.tensor(list(map(len, targets))),
        reduction="sum",
        zero_infinity=True,  # a clip that is too short for its transcript
    )
