"""Helpers for writing results and reports as JSON."""

import json
from typing import Any

JsonObject = dict[str, Any]

json_line = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
"""Encode a value as one line of JSON."""


def rounded(value: Any) -> Any:
    """Turn named tuples into objects and other tuples into lists, with floats to four places."""
    if isinstance(value, tuple):
        parts = list(map(rounded, value))
        return dict(zip(value._fields, parts, strict=True)) if hasattr(value, "_fields") else parts
    return round(value, 4) if isinstance(value, float) else value
