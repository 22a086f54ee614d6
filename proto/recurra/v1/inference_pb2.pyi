from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Boundary(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BOUNDARY_NONE: _ClassVar[Boundary]
    BOUNDARY_SENTENCE: _ClassVar[Boundary]
    BOUNDARY_FORCED: _ClassVar[Boundary]

class ChunkKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    CHUNK_KIND_UNSPECIFIED: _ClassVar[ChunkKind]
    CHUNK_KIND_TEXT: _ClassVar[ChunkKind]
    CHUNK_KIND_WORDS: _ClassVar[ChunkKind]
    CHUNK_KIND_FLUSH: _ClassVar[ChunkKind]
    CHUNK_KIND_CLOSE: _ClassVar[ChunkKind]
    CHUNK_KIND_CANCEL: _ClassVar[ChunkKind]
BOUNDARY_NONE: Boundary
BOUNDARY_SENTENCE: Boundary
BOUNDARY_FORCED: Boundary
CHUNK_KIND_UNSPECIFIED: ChunkKind
CHUNK_KIND_TEXT: ChunkKind
CHUNK_KIND_WORDS: ChunkKind
CHUNK_KIND_FLUSH: ChunkKind
CHUNK_KIND_CLOSE: ChunkKind
CHUNK_KIND_CANCEL: ChunkKind

class Words(_message.Message):
    __slots__ = ("words",)
    WORDS_FIELD_NUMBER: _ClassVar[int]
    words: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, words: _Optional[_Iterable[str]] = ...) -> None: ...

class Token(_message.Message):
    __slots__ = ("text", "start", "end", "label", "score", "boundary")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    text: str
    start: int
    end: int
    label: str
    score: float
    boundary: Boundary
    def __init__(self, text: _Optional[str] = ..., start: _Optional[int] = ..., end: _Optional[int] = ..., label: _Optional[str] = ..., score: _Optional[float] = ..., boundary: _Optional[_Union[Boundary, str]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("text", "words")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    text: str
    words: Words
    def __init__(self, text: _Optional[str] = ..., words: _Optional[_Union[Words, _Mapping]] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: _containers.RepeatedCompositeFieldContainer[Token]
    def __init__(self, tokens: _Optional[_Iterable[_Union[Token, _Mapping]]] = ...) -> None: ...

class PredictRequest(_message.Message):
    __slots__ = ("model", "inputs")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    inputs: _containers.RepeatedCompositeFieldContainer[Input]
    def __init__(self, model: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Input, _Mapping]]] = ...) -> None: ...

class PredictResponse(_message.Message):
    __slots__ = ("model", "results")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    model: str
    results: _containers.RepeatedCompositeFieldContainer[Result]
    def __init__(self, model: _Optional[str] = ..., results: _Optional[_Iterable[_Union[Result, _Mapping]]] = ...) -> None: ...

class StreamConfig(_message.Message):
    __slots__ = ("model", "finals_only")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    FINALS_ONLY_FIELD_NUMBER: _ClassVar[int]
    model: str
    finals_only: bool
    def __init__(self, model: _Optional[str] = ..., finals_only: _Optional[bool] = ...) -> None: ...

class StreamTextRequest(_message.Message):
    __slots__ = ("config", "text", "words", "flush", "close")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    WORDS_FIELD_NUMBER: _ClassVar[int]
    FLUSH_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    config: StreamConfig
    text: str
    words: Words
    flush: bool
    close: bool
    def __init__(self, config: _Optional[_Union[StreamConfig, _Mapping]] = ..., text: _Optional[str] = ..., words: _Optional[_Union[Words, _Mapping]] = ..., flush: _Optional[bool] = ..., close: _Optional[bool] = ...) -> None: ...

class StreamTextResponse(_message.Message):
    __slots__ = ("final", "provisional", "keep_provisional", "model")
    FINAL_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    KEEP_PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    final: _containers.RepeatedCompositeFieldContainer[Token]
    provisional: _containers.RepeatedCompositeFieldContainer[Token]
    keep_provisional: bool
    model: str
    def __init__(self, final: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., provisional: _Optional[_Iterable[_Union[Token, _Mapping]]] = ..., keep_provisional: _Optional[bool] = ..., model: _Optional[str] = ...) -> None: ...

class OpenStreams(_message.Message):
    __slots__ = ("config", "streams")
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    config: StreamConfig
    streams: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, config: _Optional[_Union[StreamConfig, _Mapping]] = ..., streams: _Optional[_Iterable[int]] = ...) -> None: ...

class MultiplexRequest(_message.Message):
    __slots__ = ("open", "streams", "kinds", "lengths", "strings")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    open: _containers.RepeatedCompositeFieldContainer[OpenStreams]
    streams: _containers.RepeatedScalarFieldContainer[int]
    kinds: _containers.RepeatedScalarFieldContainer[ChunkKind]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    strings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, open: _Optional[_Iterable[_Union[OpenStreams, _Mapping]]] = ..., streams: _Optional[_Iterable[int]] = ..., kinds: _Optional[_Iterable[_Union[ChunkKind, str]]] = ..., lengths: _Optional[_Iterable[int]] = ..., strings: _Optional[_Iterable[str]] = ...) -> None: ...

class TokenColumns(_message.Message):
    __slots__ = ("counts", "text", "start", "end", "label", "score", "boundary")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    BOUNDARY_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    text: _containers.RepeatedScalarFieldContainer[str]
    start: _containers.RepeatedScalarFieldContainer[int]
    end: _containers.RepeatedScalarFieldContainer[int]
    label: _containers.RepeatedScalarFieldContainer[str]
    score: _containers.RepeatedScalarFieldContainer[float]
    boundary: _containers.RepeatedScalarFieldContainer[Boundary]
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., text: _Optional[_Iterable[str]] = ..., start: _Optional[_Iterable[int]] = ..., end: _Optional[_Iterable[int]] = ..., label: _Optional[_Iterable[str]] = ..., score: _Optional[_Iterable[float]] = ..., boundary: _Optional[_Iterable[_Union[Boundary, str]]] = ...) -> None: ...

class StreamFailure(_message.Message):
    __slots__ = ("stream", "code", "message")
    STREAM_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    stream: int
    code: int
    message: str
    def __init__(self, stream: _Optional[int] = ..., code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class MultiplexResponse(_message.Message):
    __slots__ = ("opened", "streams", "credits", "final", "provisional", "closed", "failures")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    STREAMS_FIELD_NUMBER: _ClassVar[int]
    CREDITS_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    CLOSED_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    opened: _containers.RepeatedCompositeFieldContainer[OpenStreams]
    streams: _containers.RepeatedScalarFieldContainer[int]
    credits: _containers.RepeatedScalarFieldContainer[int]
    final: TokenColumns
    provisional: TokenColumns
    closed: _containers.RepeatedScalarFieldContainer[int]
    failures: _containers.RepeatedCompositeFieldContainer[StreamFailure]
    def __init__(self, opened: _Optional[_Iterable[_Union[OpenStreams, _Mapping]]] = ..., streams: _Optional[_Iterable[int]] = ..., credits: _Optional[_Iterable[int]] = ..., final: _Optional[_Union[TokenColumns, _Mapping]] = ..., provisional: _Optional[_Union[TokenColumns, _Mapping]] = ..., closed: _Optional[_Iterable[int]] = ..., failures: _Optional[_Iterable[_Union[StreamFailure, _Mapping]]] = ...) -> None: ...

class ListModelsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListModelsResponse(_message.Message):
    __slots__ = ("models",)
    MODELS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ModelInfo]
    def __init__(self, models: _Optional[_Iterable[_Union[ModelInfo, _Mapping]]] = ...) -> None: ...

class GetModelRequest(_message.Message):
    __slots__ = ("model",)
    MODEL_FIELD_NUMBER: _ClassVar[int]
    model: str
    def __init__(self, model: _Optional[str] = ...) -> None: ...

class ModelInfo(_message.Message):
    __slots__ = ("name", "version", "task", "scores", "recipe_json", "credit", "license", "device", "precision", "labels", "problem")
    class ScoresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    RECIPE_JSON_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    LICENSE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    task: str
    scores: _containers.ScalarMap[str, float]
    recipe_json: str
    credit: str
    license: str
    device: str
    precision: str
    labels: _containers.RepeatedScalarFieldContainer[str]
    problem: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., task: _Optional[str] = ..., scores: _Optional[_Mapping[str, float]] = ..., recipe_json: _Optional[str] = ..., credit: _Optional[str] = ..., license: _Optional[str] = ..., device: _Optional[str] = ..., precision: _Optional[str] = ..., labels: _Optional[_Iterable[str]] = ..., problem: _Optional[str] = ...) -> None: ...
