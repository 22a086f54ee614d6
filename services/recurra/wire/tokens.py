"""Bearer tokens. They come from the environment, since a command line is open to other users."""

import re

from recurra.core.errors import BadInput

INFERENCE_TOKEN = "RECURRA_INFERENCE_TOKEN"
TRAINING_TOKEN = "RECURRA_TRAINING_TOKEN"


def checked_token(token: str) -> str:
    """Return a bearer token, or raise `BadInput` if it cannot travel in a header."""
    if not re.fullmatch(r"[!-~]{0,4096}", token):
        raise BadInput("a token is printable ASCII with no spaces")
    return token
