"""The protocol's fixed limits, and those that an operator sets."""

from dataclasses import dataclass

MAX_MESSAGE_BYTES = 4 * 1024 * 1024
# What a client may send on a gRPC call before the server reads it, and so in one round trip.
RECEIVE_WINDOW_BYTES = 2 * 1024 * 1024
MAX_MEDIA_BODY_BYTES = 32 * 1024 * 1024  # of an HTTP request to a model of audio or images
MAX_HELD_BODY_BYTES = 512 * 1024 * 1024  # of all the large HTTP bodies that one worker holds
BODY_TIMEOUT_S = 60.0  # the longest pause within an HTTP request's body
MAX_PREDICT_INPUTS = 1024
MAX_MESSAGE_ENTRIES = 16_384  # the opens and chunks of one Multiplex message
MAX_WORD_CHARS = 1024
MAX_CLASSIFIED_ROWS = 10_000  # of one chunk
MAX_ANSWERS_BYTES = 64 * 1024 * 1024  # to one chunk of a series
MAX_TENSORS_BYTES = 2_000_000  # of one chunk, so that it fits in a stream's credit
# The cost of the input that a multiplexed stream may have unanswered.
STREAM_CREDIT = 65_536
MAX_STATE_BYTES = 32 * 1024 * 1024  # the recurrent state of a stream that can be resumed
# A checkpoint may be this much larger than its model's recurrent state.
MAX_CHECKPOINT_EXTRA_BYTES = 2 * 1024 * 1024
MAX_CHECKPOINT_BYTES = MAX_STATE_BYTES + MAX_CHECKPOINT_EXTRA_BYTES
MAX_WHOLE_CHECKPOINT_BYTES = 2 * 1024 * 1024  # a larger one travels in parts of this size
MAX_STEP_STATE_BYTES = 2 * 1024 * 1024  # of one key, so that it fits in a message beside a chunk
MAX_STEP_RESPONSE_BYTES = 64 * 1024 * 1024  # the recurrent states of one Step request's keys
# The cost of the input that a client keeps for one stream to replay: 256 MiB of bytes, or more text
# than the longest graph.
MAX_REPLAY_BYTES_COST, MAX_REPLAY_TEXT_COST = 2**23, 2**25
# How much of a replay waits for the rest, to be checked against its cursor before any of it runs.
MAX_UNCHECKED_REPLAY_COST = 2**20
HEARTBEAT_S = 4.0  # the longest silence on a Multiplex call that has had a resumable stream
MAX_BEAM = 16
MAX_SENTENCE_TOKENS = 1024  # of a translation
MAX_OUTPUT_TOKENS = 8192  # written after one prompt
MAX_STOPS = 16
MAX_TEMPERATURE = 100.0
MAX_PHRASES = 1000
MAX_PHRASE_CHARS = 100
MAX_VOCABULARY_WORDS = 10_000
MAX_LIST_CHARS = 100_000  # of all the phrases, or of the vocabulary
MAX_BOOST = 10.0
MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 4000, 384_000
MAX_CHANNELS = 64
# Of one recording, and of one Predict request's together. A stream has no such limits.
MAX_RECORDING_S = 3600
MAX_RECORDING_SAMPLES = 2**30  # in all channels
MAX_RECORDING_BYTES = 2**30
MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS = 2**25, 2**26
MAX_TREE_CHARS, MAX_TREE_NODES, MAX_TREE_DEPTH = 2**20, 50_000, 10_000
MAX_GRAPH_CHARS, MAX_GRAPH_NODES, MAX_GRAPH_EDGES = 2**24, 20_000, 100_000
MAX_UNANSWERED_SIZE = 2**30  # of all the trees, graphs or images that one model holds
# Rows and results are many small containers with no cycles. Tracing them often is wasted work.
GC_THRESHOLD = 50_000
DEFAULT_ADDRESS = "127.0.0.1:50051"
DEFAULT_TRAINER_ADDRESS = "127.0.0.1:50052"


@dataclass(frozen=True)
class Limits:
    """How much work one engine may hold."""

    max_streams: int = 100_000
    # Predict has room of its own, so that a bulk job cannot turn live streams away.
    max_predict_inputs: int = 16_384
    max_calls: int = 10_000
    idle_timeout_s: float = 600.0
    max_call_age_s: float = 600.0  # of a connection, and of a call whose streams can all resume

    @property
    def arena_rows(self) -> int:
        """How many recurrent states a model may have to hold at once."""
        return self.max_streams + self.max_predict_inputs
