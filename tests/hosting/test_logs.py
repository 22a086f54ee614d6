"""A service's log holds none of its users' data."""

import json
import logging

from recurra.hosting.logs import _Json


def test_a_log_holds_nothing_that_an_exception_or_a_library_says():
    private = "private words"
    try:
        raise KeyError(private)
    except KeyError as error:
        details = KeyError, error, error.__traceback__
    ours = logging.makeLogRecord(
        {
            "name": "recurra.x",
            "msg": "it failed",
            "model": "m@1",
            "exc_info": details,
            "levelname": "ERROR",
        }
    )
    theirs = logging.makeLogRecord(
        {"name": "asyncio", "msg": private, "exc_info": details, "levelname": "ERROR"}
    )
    first, second = (_Json().format(record) for record in (ours, theirs))
    assert private not in first + second
    assert (
        json.loads(first).items()
        >= {"message": "it failed", "model": "m@1", "exception": "KeyError"}.items()
    )
    assert "test_logs.py" in json.loads(first)["traceback"][0]
