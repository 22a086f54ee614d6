"""BLEU and chrF of generated text. sacreBLEU is imported only to score, since it is an extra."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from recurra.metrics.base import Metric, Scores
from recurra.text.spacing import is_chinese

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric as Scorer

BLEU = Metric("bleu", higher_is_better=True)

_PUNCTUATION = re.compile(r"(?<!\w)[^\w\s]|[^\w\s](?!\w)")


def _bleu_scorer(references: Sequence[str]) -> "Scorer":
    """Return sacreBLEU's scorer, with its Chinese tokeniser if over a third of the text is Han."""
    from sacrebleu.metrics import bleu

    return bleu.BLEU(tokenize="zh" if is_chinese("".join(references)) else "13a", force=True)


def translation_scores(
    texts: Sequence[str], references: Sequence[str], *, chrf: bool = True
) -> Scores:
    """Return cased sacreBLEU and chrF on raw text, with their signatures."""
    from sacrebleu.metrics.chrf import CHRF

    scorers = {BLEU.name: _bleu_scorer(references)} | ({"chrf": CHRF()} if chrf else {})
    scores: Scores = {}
    for name, scorer in scorers.items():
        scores[name] = scorer.corpus_score(texts, [references]).score
        scores[f"{name}_signature"] = str(scorer.get_signature())
    return scores | {"sentences": len(texts)}


def caption_scores(texts: Sequence[str], captions: Sequence[Sequence[str]]) -> Scores:
    """Return BLEU-4 against all of each image's captions, lower-cased and without punctuation."""

    def plain(text: str) -> str:
        return _PUNCTUATION.sub(" ", text).lower()

    # sacreBLEU takes None where an image has fewer captions than others, though its types do not.
    references: Any = list(zip_longest(*(map(plain, own) for own in captions)))
    scorer = _bleu_scorer([own[0] for own in captions])
    bleu = scorer.corpus_score(list(map(plain, texts)), references).score
    return {BLEU.name: bleu, "images": len(texts)}
