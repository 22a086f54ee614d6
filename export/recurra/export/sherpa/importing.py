"""Importing a sherpa-onnx streaming recogniser as a verified `transcribe` bundle."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import onnx

from recurra.audio import fbank, imported
from recurra.audio.codec import STEP_HOPS
from recurra.audio.imported import ImportedModel
from recurra.core.errors import BadInput, RecurraError
from recurra.core.limits import MAX_STATE_BYTES
from recurra.engine.search.transducer import Scorer, scorer_for
from recurra.export.outside.reading import read_model
from recurra.export.sherpa import checking, graphs, layout, samples
from recurra.export.sherpa.checking import QUANTISED_TOLERANCE, TOLERANCE, Reference
from recurra.export.sherpa.sources import Files
from recurra.export.sherpa.symbols import blank_of, read_symbols
from recurra.runtime.device import Device
from recurra.runtime.loader import has_int8
from recurra.runtime.optimize import passes
from recurra.runtime.session import Array, Graph
from recurra.store.manifest import Bundle, Manifest, checksum

INT8_MAX_ERROR = 0.02
"""The share of a sample's tokens that int8 may change."""
_MIN_SAMPLE_TOKENS = 20
_PAUSE_S = 1.2  # sherpa-onnx's, after some speech
_TRIAL_ROWS = 8  # of a decoder or joiner

Report = Callable[[str], object]


class _Part(NamedTuple):
    """One graph in its served form, with what the untouched one gives."""

    path: str
    served: onnx.ModelProto
    reference: Reference


def import_recogniser(
    files: Files,
    report: Report,
    variant: str = "",
    sample: Sequence[str] = (),
    int8_max_error: float = INT8_MAX_ERROR,
) -> Bundle:
    """Choose a model's files, put its graphs in their served forms, and verify those.

    What is read and assumed goes to `report`, a line each. int8 is turned on if it changes at most
    `int8_max_error` of the tokens of the `sample` recordings, or else of the folder's test_wavs.
    """
    chosen = layout.choose_encoder(files, variant, report)
    original = read_model(files[chosen.path])
    declared = graphs.encoder_layout(original, chosen.path)
    if not chosen.role and declared.model_type != "zipformer2":
        raise BadInput(f"{chosen.path} is a transducer's encoder, so its name must have 'encoder'")
    others = [layout.companion(files, chosen, r).path for r in ("decoder", "joiner") if chosen.role]
    symbols = read_symbols(files[tokens_path := layout.tokens_file(files, chosen)])
    clips = samples.clips_of(sample) if sample else _own_clips(files, report)
    frames, mels = declared.window.shape
    model = ImportedModel(
        model_type=declared.model_type,
        window_frames=frames,
        shift_frames=declared.shift_frames,
        context_size=0,
        symbols=[],
        blank=0,
        encoder_weights=sum(math.prod(tensor.dims) for tensor in original.graph.initializer),
    )
    features = fbank.fbank_graph(mels)
    noise = [samples.windows_of(clip, features, model) for clip in samples.noise()]
    parts = {"encoder": _encoder(original, declared, chosen.path, noise)}
    context_size = 0
    if others:
        decoder, joiner = ((read_model(files[path]), path) for path in others)
        context_size = graphs.positive(graphs.metadata(decoder[0]), "context_size", decoder[1])
        parts["decoder"] = _decoder(*decoder, context_size)
        parts["joiner"] = _joiner(*joiner, parts["encoder"], parts["decoder"])
    labels = parts["joiner" if others else "encoder"].reference.outputs[0].shape[-1]
    if missing := [token for token in range(labels) if token not in symbols]:
        raise BadInput(f"the model has {labels} tokens, and {tokens_path} lacks id {missing[0]}")
    listed = [symbols[token] for token in range(labels)]
    blank = 0 if others else blank_of(listed, tokens_path)
    model = model.model_copy(
        update={"context_size": context_size, "symbols": listed, "blank": blank}
    )
    _describe(model, [chosen.path, *others, tokens_path], mels, report)

    names = {role: _float_passes(part) for role, part in parts.items() if role != "encoder"}
    loaded = {
        role: Graph(passes.apply(parts[role].served, names[role]), Device()) for role in names
    }
    scorer = scorer_for(model, loaded.__getitem__)
    speech = [samples.windows_of(clip, features, model) for clip in clips]
    encoder, names["encoder"], int8 = _optimised_encoder(
        parts["encoder"], scorer, speech, int8_max_error, report
    )
    served = {role: part.served for role, part in parts.items()} | {"encoder": encoder}
    stored = {f"{name}.onnx": graph.SerializeToString() for name, graph in served.items()}
    stored[imported.FILE] = model.model_copy(update={"passes": names}).model_dump_json().encode()
    recipe = {"sample_rate": fbank.SAMPLE_RATE, "mels": mels, "beam": 1, "pause_s": _PAUSE_S}
    checksums = {name: checksum(data) for name, data in stored.items()}
    return Bundle(Manifest(task="transcribe", recipe=recipe, int8=int8, files=checksums), stored)


def _own_clips(files: Files, report: Report) -> list[samples.Clip]:
    """Read the folder's test_wavs. The user did not ask for them, so a bad one is only skipped."""
    clips: list[samples.Clip] = []
    for path in layout.sample_recordings(files):
        try:
            clips += samples.clips_of([files[path]])
        except RecurraError as error:
            report(f"skipped {path}: {error}")
        if len(clips) >= samples.MAX_CLIPS:
            break
    return clips[: samples.MAX_CLIPS]


def _describe(model: ImportedModel, paths: list[str], mels: int, report: Report) -> None:
    kind = "transducer" if model.context_size else "CTC model"
    report(f"read {', '.join(paths)}")
    report(
        f"a streaming {graphs.MODEL_TYPES[model.model_type]} {kind} with {len(model.symbols):,} "
        f"tokens, which reads {10 * model.window_frames} ms of audio every "
        f"{10 * model.shift_frames} ms"
    )
    report(
        f"assumed sherpa-onnx's defaults, which the files do not state: Kaldi's fbank in {mels} "
        f"bands at 16 kHz, greedy search, and an endpoint after {_PAUSE_S} s"
    )


@contextmanager
def _running(path: str) -> Iterator[None]:
    """Turn a failure of an untrusted graph into `BadInput`."""
    try:
        yield
    except RecurraError:
        raise
    except Exception as error:
        cause = " ".join(str(error).rpartition("Status Message: ")[2].split())
        raise BadInput(f"{path} does not run as sherpa-onnx would run it: {cause:.400}") from error


def _tolerance(original: onnx.ModelProto) -> float:
    return QUANTISED_TOLERANCE if graphs.is_quantised(original) else TOLERANCE


def _encoder(
    original: onnx.ModelProto, declared: graphs.EncoderLayout, path: str, streams: list[Array]
) -> _Part:
    if (size := 4 * sum(math.prod(port.shape) for port in declared.state)) > MAX_STATE_BYTES:
        raise BadInput(f"{path} has {size:,} bytes of state; the limit is {MAX_STATE_BYTES:,}")
    with _running(path):
        graph = Graph(original, Device())
        outputs = [checking.run_original(graph, declared, windows) for windows in streams]
        steps, width = outputs[0].shape
        if steps * STEP_HOPS != len(streams[0]) * declared.shift_frames:
            raise BadInput(f"{path} should give one output for every {STEP_HOPS} frames")
        served = graphs.served_encoder(original, declared, width)
    return _Part(
        path, served, Reference(streams, outputs, checking.run_encoder, _tolerance(original))
    )


def _decoder(original: onnx.ModelProto, path: str, context_size: int) -> _Part:
    vocabulary = graphs.positive(graphs.metadata(original), "vocab_size", path)

    def run(graph: Graph, rows: Sequence[Array]) -> list[Array]:
        return list(graph.run(["decoded"], {"context": np.stack(rows)})[0])

    with _running(path):
        rows = list(np.random.default_rng(0).integers(vocabulary, size=(_TRIAL_ROWS, context_size)))
        outputs = _run_rows(original, [[row] for row in rows])
        served = graphs.served_decoder(original, context_size)
    return _Part(path, served, Reference(rows, outputs, run, _tolerance(original)))


def _joiner(original: onnx.ModelProto, path: str, encoder: _Part, decoder: _Part) -> _Part:
    pairs = list(zip(encoder.reference.outputs[0], decoder.reference.outputs, strict=False))
    encoded, decoded = map(len, pairs[0])

    def run(graph: Graph, rows: Sequence[Array]) -> list[Array]:
        left, right = map(np.ascontiguousarray, np.split(np.stack(rows), [encoded], 1))
        return list(graph.run(["log_probs"], {"encoded": left, "decoded": right})[0])

    with _running(path):
        outputs = [logits - np.logaddexp.reduce(logits) for logits in _run_rows(original, pairs)]
        served = graphs.served_joiner(original, encoded, decoded)
    rows = list(map(np.concatenate, pairs))
    return _Part(path, served, Reference(rows, outputs, run, _tolerance(original)))


def _run_rows(original: onnx.ModelProto, rows: Sequence[Sequence[Array]]) -> list[Array]:
    """Run an untouched graph on each row alone. A row has a value for each input, in order."""
    graph, output = Graph(original, Device()), original.graph.output[0].name
    feeds = (zip(graph.input_shapes, row, strict=True) for row in rows)
    return [graph.run([output], {name: x[None] for name, x in feed})[0][0] for feed in feeds]


def _float_passes(part: _Part) -> list[str]:
    """Choose a graph's float passes, and refuse it unless it then matches the original."""
    with _running(part.path):
        names = passes.choose_passes(part.served, lambda m: not part.reference.fault(m), int8=False)
        if not names and (fault := part.reference.fault(part.served)):
            raise BadInput(f"{part.path} cannot be served: it {fault}")
    return names


def _optimised_encoder(
    part: _Part, scorer: Scorer, speech: list[Array], max_error: float, report: Report
) -> tuple[onnx.ModelProto, list[str], bool]:
    """Return the encoder to store, its passes, and whether int8 holds on the `speech`."""
    names = _float_passes(part)
    if not speech:
        report("serving float: int8 needs a check on speech, from test_wavs or --sample")
        return part.served, names, False
    graph = Graph(passes.apply(part.served, names), Device())
    wanted = checking.transcripts(graph, scorer, speech)
    if (total := sum(map(len, wanted))) < _MIN_SAMPLE_TOKENS:
        report(
            f"serving float: the model finds {total} tokens in the sample, and a check of int8 "
            f"needs {_MIN_SAMPLE_TOKENS}; give more speech with --sample"
        )
        return part.served, names, False
    errors: list[int] = []

    def holds(candidate: onnx.ModelProto) -> bool:
        if not has_int8(candidate.graph):
            return not part.reference.fault(candidate)
        got = checking.transcripts(Graph(candidate, Device()), scorer, speech)
        errors.append(checking.token_errors(got, wanted))
        return errors[-1] <= max_error * total and not part.reference.fault(candidate, math.inf)

    # Half of the clips are held out, so that the check meets values that calibration has not.
    calibrated = part.served
    if held_in := speech[1::2]:
        calibrated = passes.calibrate(part.served, checking.encoder_feeds(graph, held_in))
    with_int8 = passes.choose_passes(calibrated, holds, int8=True)
    if with_int8 != passes.usable(with_int8, int8=False):
        report(f"serving int8: it changes {errors[-1]} of the sample's {total} tokens")
        return calibrated, with_int8, True
    if errors:
        report(
            f"serving float: int8 changes {min(errors)} of the sample's {total} tokens, and "
            f"--int8-max-error allows a share of {max_error:g}"
        )
    else:
        report("serving float: no part of the encoder gains from int8")
    return part.served, names, False
