"""Word and character error rates. jiwer is imported only to score, since it is an extra."""

from collections.abc import Sequence

from recurra.metrics.base import Metric, Scores
from recurra.text.spacing import joined, words_of

WER = Metric("wer", higher_is_better=False)


def transcript_scores(texts: Sequence[str], references: Sequence[str]) -> Scores:
    """Return WER, CER (counting spaces) and the proportion of clips with no error, in percent."""
    import jiwer

    got, wanted = ([words_of(text) for text in side] for side in (texts, references))
    return {
        WER.name: 100 * jiwer.wer(list(map(" ".join, wanted)), list(map(" ".join, got))),
        "cer": 100 * jiwer.cer(list(map(joined, wanted)), list(map(joined, got))),
        "accuracy": 100 * sum(map(list.__eq__, got, wanted)) / len(wanted),
        "clips": len(wanted),
    }
