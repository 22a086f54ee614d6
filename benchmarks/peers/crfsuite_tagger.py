"""The peer for entities: CRFsuite with the usual word, affix, shape and neighbour features."""

import re
import tempfile

import pycrfsuite

from recurra.tasks.tag.scores import entity_scores

PENALTIES = [(0.0, 0.01), (0.0, 0.1), (0.01, 0.01), (0.1, 0.01), (0.1, 0.1)]  # L1 and L2


def _shape(word):
    return re.sub(
        r"(.)\1+", r"\1", re.sub(r"\d", "0", re.sub("[a-z]", "x", re.sub("[A-Z]", "X", word)))
    )


def _features(words):
    padded = ["<s>", "<s>", *words, "</s>", "</s>"]
    for at, word in enumerate(words, 2):
        lower = word.lower()
        found = ["bias", f"length={min(len(word), 8)}"]
        found += [
            f"{side}{n}={part}"
            for n in (1, 2, 3)
            for side, part in zip("ps", (lower[:n], lower[-n:]), strict=True)
        ]
        for offset in range(-2, 3):
            near = padded[at + offset]
            found += [f"w{offset}={near.lower()}", f"shape{offset}={_shape(near)}"]
            if abs(offset) == 1:
                found += [f"first{offset}={near[0]}", f"last{offset}={near[-1]}"]
        yield found


def entity_f1(train, dev, test):
    """Return CRFsuite's entity F1 on dev and on test, with the penalties that are best on dev."""
    trainer = pycrfsuite.Trainer(verbose=False)
    for sentence in train:
        trainer.append(list(_features(sentence.words)), sentence.labels)
    scores = []
    for l1, l2 in PENALTIES:
        trainer.set_params(
            {"c1": l1, "c2": l2, "max_iterations": 100, "feature.possible_transitions": True}
        )
        with tempfile.NamedTemporaryFile() as file:
            trainer.train(file.name)
            tagger = pycrfsuite.Tagger()
            tagger.open(file.name)
            scores.append(
                [
                    entity_scores(
                        (tagger.tag(list(_features(one.words))) for one in part),
                        (one.labels for one in part),
                    )["f1"]
                    for part in (dev, test)
                ]
            )
    return max(scores, key=lambda pair: pair[0])
