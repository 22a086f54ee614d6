"""Finds or downloads a pretrained encoder's files: settings and safetensors, and never code."""

import os
from pathlib import Path

from recurra.core.errors import BadInput
from recurra.io.files import confined, is_confined

PREPROCESSOR = "preprocessor_config.json"
FILES = "config.json", PREPROCESSOR, "model.safetensors"


def encoder_folder(encoder: str) -> Path:
    """Return the folder of `encoder`, which is a local folder or an id on the Hugging Face hub."""
    if not (folder := Path(confined(encoder))).is_dir():
        if is_confined():
            raise BadInput(
                f"a job downloads nothing, and {encoder} is not in the data folder; put it there, "
                "and name it with --set encoder=FOLDER"
            )
        folder = _downloaded(encoder)
    for name in FILES:
        if not Path(confined(str(folder / name))).is_file():
            raise BadInput(f"the encoder {encoder} has no {name}")
    return folder


def _downloaded(encoder: str) -> Path:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(encoder, allow_patterns=list(FILES)))
    except Exception as error:  # the hub's own errors, and its HTTP library's
        cause = " ".join(str(error).split())
        raise BadInput(f"{encoder} is no folder, and cannot be downloaded: {cause:.300}") from None
