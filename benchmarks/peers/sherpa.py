"""sherpa-onnx's own streaming recogniser, on one thread, and its reference features."""

from pathlib import Path

import kaldi_native_fbank
import numpy as np
import onnxruntime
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


def encoder_outputs(folder, waves):
    """Return [streams, steps, width] from a folder's untouched float encoder, or its CTC graph.

    sherpa-onnx does not show these, so this runs the file as it does, on waves of equal length.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    path = graph_file(folder, "ctc") or graph_file(folder, "encoder")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    metadata = session.get_modelmeta().custom_metadata_map
    window, shift = int(metadata["T"]), int(metadata["decode_chunk_len"])
    names = [one.name for one in session.get_inputs()]
    states = [
        np.zeros(
            [len(waves) if size == "N" else size for size in one.shape],
            np.int64 if "int64" in one.type else np.float32,
        )
        for one in session.get_inputs()[1:]
    ]
    x, outputs = np.array(list(map(features, waves))), []
    for start in range(0, x.shape[1] - window + 1, shift):
        feed = dict(zip(names, [x[:, start : start + window], *states], strict=True))
        output, *states = session.run(None, feed)
        outputs.append(output)
    return np.concatenate(outputs, axis=1)
