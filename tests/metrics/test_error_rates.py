"""Word and character error rates."""

import pytest

from recurra.metrics.wer import transcript_scores


def test_error_rates_can_be_checked_on_paper():
    scores = transcript_scores(["a b", "", "x"], ["A, c!", "de", "x"])
    assert scores == {"wer": 50, "cer": 50, "accuracy": pytest.approx(100 / 3), "clips": 3}
