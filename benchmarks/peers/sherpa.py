"""sherpa-onnx's own streaming recogniser, on one thread, and its reference features."""

from pathlib import Path

import kaldi_native_fbank
import numpy as np
import sherpa_onnx

RATE, MELS = 16_000, 80


def graph_file(folder, part, int8=False):
    """Return the path of a folder's `encoder`, `decoder`, `joiner` or `ctc` graph, or None.

    With `int8` it is the quantised file, if the folder has one for this part.
    """
    files = {".int8." in path.name: path for path in Path(folder).glob(f"{part}*.onnx")}
    return files.get(int8, files.get(False))


def recogniser(folder, int8=False, **options):
    """Load a model folder, for greedy search unless `options` choose another."""
    options |= {"tokens": str(Path(folder) / "tokens.txt"), "num_threads": 1}
    if ctc := graph_file(folder, "ctc", int8):
        return sherpa_onnx.OnlineRecognizer.from_zipformer2_ctc(model=str(ctc), **options)
    parts = {part: str(graph_file(folder, part, int8)) for part in ("encoder", "decoder", "joiner")}
    return sherpa_onnx.OnlineRecognizer.from_transducer(**parts, **options)


def decode_ready(model, streams, batch):
    """Decode every whole window that the streams hold, `batch` streams at a time."""
    while ready := [stream for stream in streams if model.is_ready(stream)]:
        for start in range(0, len(ready), batch):
            model.decode_streams(ready[start : start + batch])


def transcribe(model, waves, tail_s=0.0):
    """Return the result for each 16 kHz waveform, with `tail_s` of silence after it."""
    streams = [model.create_stream() for _ in waves]
    for stream, wave in zip(streams, waves, strict=True):
        stream.accept_waveform(RATE, np.pad(wave, (0, round(tail_s * RATE))))
        stream.input_finished()
    decode_ready(model, streams, batch=32)
    return [model.get_result_all(stream) for stream in streams]


def features(wave):
    """Return the [frames, MELS] filterbank that sherpa-onnx computes for a 16 kHz waveform."""
    options = kaldi_native_fbank.FbankOptions()
    options.frame_opts.dither, options.frame_opts.snip_edges = 0, False
    options.mel_opts.num_bins, options.mel_opts.high_freq = MELS, -400
    bank = kaldi_native_fbank.OnlineFbank(options)
    bank.accept_waveform(RATE, wave.tolist())
    bank.input_finished()
    return np.array([bank.get_frame(n) for n in range(bank.num_frames_ready)], np.float32)
