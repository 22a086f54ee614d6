"""The protocol's fixed limits, and those that an operator sets."""

from dataclasses import dataclass

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
MAX_PREDICT_INPUTS = 1024
MAX_MESSAGE_ENTRIES = 16_384  # the opens and chunks of one Multiplex message
MAX_WORD_CHARS = 1024
# The cost of the input that a multiplexed stream may have unanswered.
STREAM_CREDIT = 65_536
MAX_BEAM = 16
MAX_OUTPUT_TOKENS = 1024  # of one sentence
DEFAULT_ADDRESS = "127.0.0.1:50051"


@dataclass(frozen=True)
class Limits:
    """How much work one engine may hold."""

    max_streams: int = 100_000
    # Predict has room of its own, so that a bulk job cannot turn live streams away.
    max_predict_inputs: int = 16_384
    max_calls: int = 10_000
    idle_timeout_s: float = 600.0

    @property
    def arena_rows(self) -> int:
        return self.max_streams + self.max_predict_inputs
