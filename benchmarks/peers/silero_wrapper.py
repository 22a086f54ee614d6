"""Silero VAD as its makers ship it, from the folder that `make build/silero/installed` fills."""

import sys
from pathlib import Path

import torch

PACKAGE = Path(__file__).parents[2] / "build/silero"
MODEL = PACKAGE / "silero_vad/data/silero_vad.onnx"
FLAGS = "--state", "auto", "--constant", "sr=16000", "--context", "input=64", "--shape", "input=512"
RATE, CHUNK = 16_000, 512


def wrapper():
    """Load Silero VAD through its makers' own Python wrapper."""
    sys.path.append(str(PACKAGE))
    from silero_vad import load_silero_vad

    return load_silero_vad(onnx=True)


def probabilities(model, chunks):
    """Return the probability of speech in each chunk of one stream, given as [chunks, 512]."""
    model.reset_states()
    return [model(chunk, RATE).item() for chunk in torch.from_numpy(chunks)]
