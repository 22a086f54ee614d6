"""Exports a pretrained image encoder as a graph from pixels to a few pooled patch vectors."""

import inspect
import json
import math
from typing import Any

import torch
from torch import Tensor, nn

from recurra.core.errors import BadInput
from recurra.export.from_torch import export_graph, round_to_half
from recurra.export.spec import GraphSpec
from recurra.tasks.caption.hub import PREPROCESSOR, encoder_folder
from recurra.tasks.caption.recipe import CaptionRecipe


class _Vision(nn.Module):
    """Maps pixels from 0 to 255, [size, size, 3], to [patches, width]: any class tokens, and then
    the patch vectors averaged over a grid.

    It takes one image at a time, so that no other can change its result.
    """

    def __init__(self, encoder: Any, settings: dict[str, Any], size: int, grid: int) -> None:
        super().__init__()
        self.encoder, self.options = encoder, dict[str, bool]()
        normalises = settings.get("do_normalize", True)
        mean, spread = (settings["image_mean"], settings["image_std"]) if normalises else (0, 1)
        self.mean, self.spread = (nn.Buffer(255 * torch.tensor(v).float()) for v in (mean, spread))
        if "interpolate_pos_encoding" in inspect.signature(encoder.forward).parameters:
            self.options["interpolate_pos_encoding"] = True
        with torch.no_grad():
            count = len(self._patch_vectors(torch.zeros(size, size, 3)))
        side = math.isqrt(count)
        identity, extra = torch.eye(count), count - side * side
        cells = identity[:, extra:].reshape(count, side, side)
        cells = nn.functional.adaptive_avg_pool2d(cells, min(grid, side)).flatten(1)
        self.pool = nn.Buffer(torch.cat([identity[:, :extra], cells], 1).T.contiguous())

    def _patch_vectors(self, x: Tensor) -> Tensor:
        x = ((x - self.mean) / self.spread).permute(2, 0, 1)[None]
        y: Tensor = self.encoder(pixel_values=x, **self.options).last_hidden_state[0]
        return y.flatten(1).T if y.ndim == 3 else y

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.pool @ self._patch_vectors(x),)


def export_vision(recipe: CaptionRecipe) -> bytes:
    """Load the recipe's pretrained encoder, and return its ONNX graph."""
    folder, size = encoder_folder(recipe.encoder), recipe.image_size
    import transformers  # after the hub's settings are made

    transformers.logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        encoder, report = transformers.AutoModel.from_pretrained(
            folder,
            use_safetensors=True,
            trust_remote_code=False,
            local_files_only=True,
            dtype=torch.float32,
            attn_implementation="eager",
            output_loading_info=True,
        )
        if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
            raise ValueError(f"its file lacks {min(missing)}")
        encoder = getattr(encoder, "vision_model", encoder).eval()
        round_to_half(encoder)
        settings = json.loads((folder / PREPROCESSOR).read_bytes())
        vision = _Vision(encoder, settings, size, recipe.grid)
    except Exception as error:  # Transformers raises many kinds
        cause = " ".join(str(error).split())
        raise BadInput(
            f"{recipe.encoder} cannot be used as an image encoder: {cause:.300}"
        ) from None
    return export_graph(
        GraphSpec(vision, {"x": {}}, ["y"], lambda *_: (255 * torch.rand(size, size, 3),))
    )
