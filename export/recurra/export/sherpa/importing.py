"""Importing a sherpa-onnx streaming recogniser as a verified `transcribe` bundle."""

import math
from collections.abc import Callable, Sequence

import onnx

from recurra.audio import fbank, imported
from recurra.audio.imported import ImportedModel
from recurra.core.errors import BadInput, RecurraError
from recurra.engine.search.transducer import Scorer, scorer_for
from recurra.export.outside.reading import read_model
from recurra.export.sherpa import checking, graphs, layout, samples
from recurra.export.sherpa.parts import Part, decoder_part, encoder_part, joiner_part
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

Report = Callable[[str], object]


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
    parts = {"encoder": encoder_part(original, declared, chosen.path, noise)}
    context_size = 0
    if others:
        decoder, joiner = ((read_model(files[path]), path) for path in others)
        context_size = graphs.positive(graphs.metadata(decoder[0]), "context_size", decoder[1])
        parts["decoder"] = decoder_part(*decoder, context_size)
        parts["joiner"] = joiner_part(*joiner, parts["encoder"], parts["decoder"])
    labels = parts["joiner" if others else "encoder"].reference.outputs[0].shape[-1]
    if missing := [token for token in range(labels) if token not in symbols]:
        raise BadInput(f"the model has {labels} tokens, and {tokens_path} lacks id {missing[0]}")
    listed = [symbols[token] for token in range(labels)]
    blank = 0 if others else blank_of(listed, tokens_path)
    model = model.model_copy(
        update={"context_size": context_size, "symbols": listed, "blank": blank}
    )
    _describe(model, [chosen.path, *others, tokens_path], mels, report)
    if graphs.is_quantised(original):
        report("the encoder came quantised with scales from its batch, so it is read as float")
    if not all(part.reference.is_batch_invariant(part.graph) for part in parts.values()):
        report("its graphs round differently in a batch, which may change a result's last digits")

    scorer = scorer_for(model, lambda role: parts[role].graph)
    speech = [samples.windows_of(clip, features, model) for clip in clips]
    if quantised := _with_int8(parts["encoder"], scorer, speech, int8_max_error, report):
        parts["encoder"] = quantised
    return _bundle(model, parts, mels, int8=quantised is not None)


def _bundle(model: ImportedModel, parts: dict[str, Part], mels: int, *, int8: bool) -> Bundle:
    stored = {f"{role}.onnx": part.served.SerializeToString() for role, part in parts.items()}
    names = {role: part.passes for role, part in parts.items()}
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


def _with_int8(
    part: Part, scorer: Scorer, speech: list[Array], max_error: float, report: Report
) -> Part | None:
    """Return the encoder with int8 passes if they hold on the `speech`, and say why if not."""
    if not speech:
        report("serving float: int8 needs a check on speech, from test_wavs or --sample")
        return None
    wanted = checking.transcripts(part.graph, scorer, speech)
    if (total := sum(map(len, wanted))) < _MIN_SAMPLE_TOKENS:
        report(
            f"serving float: the model finds {total} tokens in the sample, and a check of int8 "
            f"needs {_MIN_SAMPLE_TOKENS}; give more speech with --sample"
        )
        return None
    errors: list[int] = []  # of each int8 form that is tried
    held: list[bool] = []

    def holds(candidate: onnx.ModelProto) -> bool:
        if not has_int8(candidate.graph):
            return not part.reference.fault(candidate)
        got = checking.transcripts(Graph(candidate, Device()), scorer, speech)
        errors.append(checking.token_errors(got, wanted))
        close = errors[-1] <= max_error * total
        held.append(close and not part.reference.fault(candidate, math.inf))
        return held[-1]

    # Half of the clips are held out, so that the check meets values that calibration has not.
    calibrated = part.served
    if held_in := speech[1::2]:
        calibrated = passes.calibrate(part.served, checking.encoder_feeds(part.graph, held_in))
    with_int8 = passes.choose_passes(calibrated, holds, int8=True)
    if any(held):
        report(f"serving int8: it changes {errors[-1]} of the sample's {total} tokens")
        return part._replace(served=calibrated, passes=with_int8)
    if errors and min(errors) <= max_error * total:
        report("serving float: in int8 a stream would depend on the others in its batch")
    elif errors:
        report(
            f"serving float: int8 changes {min(errors)} of the sample's {total} tokens, and "
            f"--int8-max-error allows a share of {max_error:g}"
        )
    else:
        report("serving float: no part of the encoder gains from int8")
    return None
