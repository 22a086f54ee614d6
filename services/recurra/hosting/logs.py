"""Logs as JSON, an object a line, on standard error.

They hold no user's text. A message is a fixed phrase, and an exception is logged by its type and
frames alone, since what it says may quote the input.
"""

import json
import logging
import traceback
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class _Json(logging.Formatter):
    """Formats a record as one line of JSON, with its `extra` fields."""

    def format(self, record: logging.LogRecord) -> str:
        ours = record.name.startswith("recurra.")
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            # A library may put anything in its message, so only its source is given.
            "message": record.msg if ours else f"from {record.name}, line {record.lineno}",
            "pid": record.process,
        }
        if ours:
            entry |= {key: value for key, value in vars(record).items() if key not in _STANDARD}
        if record.exc_info and record.exc_info[0]:
            frames = traceback.extract_tb(record.exc_info[2])
            entry["exception"] = record.exc_info[0].__name__
            entry["traceback"] = [f"{f.filename}:{f.lineno} {f.name}" for f in frames]
        return json.dumps(entry, default=str)


def start_logging(level: int = logging.INFO) -> None:
    """Log Recurra's records from `level` up, and other libraries' only from warnings up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Json())
    logging.basicConfig(level=max(level, logging.WARNING), handlers=[handler], force=True)
    logging.getLogger("recurra").setLevel(level)
