"""Results as JSON."""

import json
from collections.abc import Iterable
from typing import Any

from recurra.core.results import Boundary, Token

json_line = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode
_BOUNDARY_NAMES = {boundary.value: boundary.name.lower() for boundary in Boundary}


def token_objects(tokens: Iterable[Token]) -> list[dict[str, Any]]:
    return [
        {
            "text": text,
            "start": start,
            "end": end,
            "label": label,
            "score": round(score, 4),
            "boundary": _BOUNDARY_NAMES[boundary],
        }
        for text, start, end, label, score, boundary in tokens
    ]
