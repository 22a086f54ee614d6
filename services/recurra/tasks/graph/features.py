"""Encoding the attributes of nodes or edges as feature rows, for training and serving alike."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from recurra.core.errors import BadInput
from recurra.io.numbers import is_missing, is_number
from recurra.runtime.session import Array
from recurra.tasks.graph.data import category
from recurra.tasks.graph.recipe import Feature

_MAX_CATEGORIES, _MAX_FEATURES = 256, 4096
_MAX_Z_SCORE = 1e4  # standardised numbers are clipped to this

Items = Sequence[dict[str, Any]]


def fit(items: Items, ignored: Collection[str], what: str) -> list[Feature]:
    """Choose how to encode each attribute of the training set's nodes or edges.

    Numbers are standardised, and other values are one-hot encoded. A category must occur twice, so
    an attribute that names each item is left out. `what` is "node" or "edge", for error messages.
    """
    by_key = defaultdict(list)
    for item in items:
        for key, value in item.items():
            if value is not None and key not in ignored:
                by_key[key].append(value)
    features = []
    for key, values in sorted(by_key.items()):
        required = len(values) == len(items)
        if key == "label" or not _is_numeric(values):
            counts = Counter(map(category, values)).most_common(_MAX_CATEGORIES)
            if categories := sorted(name for name, count in counts if count > 1):
                features.append(Feature(key=key, required=required, categories=categories))
        else:
            features.append(fit_numbers(key, values, what, required))
    if width_of(features) > _MAX_FEATURES:
        raise BadInput(
            f"each {what} has {width_of(features):,} features, and the limit is {_MAX_FEATURES:,}; "
            "leave some out with --set ignore=NAME,NAME"
        )
    return features


def _is_numeric(values: list[Any]) -> bool:
    """Whether the values are numbers. Integers that are all written as text count as codes."""
    kinds = set(map(type, values))
    texts = [value for value in values if isinstance(value, str) and not is_missing(value)]
    written = all(map(is_number, texts)) and (int in kinds or "." in "".join(texts))
    return bool(kinds & {float, list}) or (written and kinds <= {int, str})


def fit_numbers(key: str, values: list[Any], what: str, required: bool = True) -> Feature:
    """Fit the mean and scale of an attribute that holds a number or a list of them."""
    width = len(values[0]) if isinstance(values[0], list) else 1
    numbers = np.ma.masked_invalid(_to_array(key, values, width, what).clip(-1e100, 1e100))
    mean, scale = numbers.mean(0).filled(0), numbers.std(0).filled(0)
    scale = np.where(scale > 1e-9 * np.abs(mean), scale, 1)
    required = required and not numbers.mask.any()
    return Feature(key=key, required=required, mean=mean.tolist(), scale=scale.tolist())


def width_of(features: Sequence[Feature]) -> int:
    """Return the width of an encoded row. Column 0 is reserved for degree or edge direction."""
    return 1 + sum(len(feature.categories or feature.mean) for feature in features)


def encode(items: Items, features: Sequence[Feature], what: str) -> Array:
    """Encode the items as [items, width].

    A missing number counts as the mean, and a missing or unseen category as all zeros.
    """
    rows, at = np.zeros((len(items), width_of(features)), np.float32), 1
    for feature in features if items else ():
        values = list(map(dict.get, items, repeat(feature.key)))
        if feature.required and None in values:
            lacking = items[values.index(None)]
            raise BadInput(f"the model needs each {what}'s {feature.key!r}; see {lacking!r:.100}")
        own = rows[:, at : (at := at + len(feature.categories or feature.mean))]
        if feature.categories:
            names: Any = values if {*map(type, values)} == {str} else map(category, values)
            places = {name: place for place, name in enumerate(feature.categories)}
            found = np.fromiter(map(places.get, names, repeat(-1)), np.int64, len(values))
            own[np.arange(len(found)), found] = found >= 0
        else:
            numbers = _to_array(feature.key, values, len(feature.mean), what).clip(-1e100, 1e100)
            own[:] = np.nan_to_num(
                ((numbers - feature.mean) / feature.scale).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
            )
    return rows


def _to_array(key: str, values: list[Any], width: int, what: str) -> Array:
    """Return the values as [values, width], with NaN where one is missing."""
    try:
        return np.array(values, np.float64).reshape(len(values), width)
    except (TypeError, ValueError):
        rows = np.full((len(values), width), np.nan)
    for row, value in zip(rows, values, strict=True):
        try:
            missing = value is None or (isinstance(value, str) and is_missing(value))
            row[:] = np.nan if missing else np.array(value, np.float64).reshape(width)
        except (TypeError, ValueError):
            raise BadInput(f"each {what}'s {key!r} is {width} numbers, not {value!r:.60}") from None
    return rows
