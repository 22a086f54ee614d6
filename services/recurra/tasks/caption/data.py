"""Reads a captioner's manifests, COCO-style JSON and images, and evaluates it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from recurra.core.errors import BadInput
from recurra.io.downloads import file_name
from recurra.io.files import UTF_8, Line, locate, read_lines
from recurra.io.tables import Column, read_table
from recurra.kinds.image import Image
from recurra.metrics.base import Scores
from recurra.metrics.bleu import caption_scores
from recurra.tasks.base import Input, Pack, Predict
from recurra.tasks.caption import hub
from recurra.tasks.caption.recipe import CaptionRecipe

_IMAGE_NAMES = "image", "file_name", "image_path", "image_name", "path", "file", "img"
_CAPTION_NAMES = "caption", "text", "captions", "sentence", "description", "comment"

Row = tuple[str, str, str]  # the image, a caption and the split


class Example(NamedTuple):
    """An image file, and all of its reference captions."""

    path: str
    captions: list[str]
    split: str  # "train", "val", "test", or "" if the file does not say


def read_examples(source: str, recipe: CaptionRecipe, *, training: bool = False) -> list[Example]:
    """Read the captioned images of a manifest or of COCO-style JSON.

    Where the file names splits, training leaves out the test images and evaluation takes only them.
    """
    examples = _all_examples(source, recipe)
    chosen = [one for one in examples if (one.split == "test") != training]
    if not (chosen := chosen if training else chosen or examples):
        raise BadInput(f"{source} has no captioned images" + " to train on" * bool(examples))
    return chosen


def _all_examples(source: str, recipe: CaptionRecipe) -> list[Example]:
    """Read the examples of every split, and find their image files."""
    lines = list(read_lines(source, recipe.encoding))
    by_image, splits = defaultdict(list), {}
    for path, caption, split in _coco_rows(source, lines) or _table_rows(source, lines, recipe):
        if caption := " ".join(caption.split()):
            by_image[path].append(caption)
            splits[path] = {"dev": "val", "valid": "val", "validation": "val"}.get(split, split)
    # COCO keeps annotations/captions_train2017.json beside the folder train2017.
    coco = "../" + file_name(source).partition(".")[0].removeprefix("captions_")
    folders = [recipe.image_folder] if recipe.image_folder else ["images", "Images", "imgs", coco]
    return [Example(locate(p, source, *folders), own, splits[p]) for p, own in by_image.items()]


def _coco_rows(source: str, lines: list[Line]) -> list[Row]:
    """Read JSON with COCO's `annotations`, or with `sentences` in each image.

    Returns no rows if the file is in another format.
    """
    text = "\n".join(line for _, line in lines)
    if not (text.lstrip().startswith("{") and re.search(r'"images"\s*:\s*\[', text)):
        return []
    try:
        whole, captions, rows = json.loads(text), defaultdict(list), []
        for one in whole.get("annotations", ()):
            captions[one["image_id"]].append(one["caption"])
        for image in whole["images"]:
            name = image["file_name"] if "file_name" in image else image["filename"]
            path = str(PurePosixPath(image.get("filepath", ""), name))
            own = [one["raw"] for one in image.get("sentences", ())]
            own += captions.pop(image.get("id"), [])
            rows += [(path, caption.strip(), image.get("split", "").lower()) for caption in own]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadInput(f"{source} is not COCO-style JSON: {error!r:.200}") from None
    for lost in captions:
        raise BadInput(f"{source} has a caption for image {lost!r:.60}, which it does not list")
    if not rows:
        raise BadInput(f"{source} has no captions")
    return rows


def _table_rows(source: str, lines: list[Line], recipe: CaptionRecipe) -> Iterator[Row]:
    """Read a manifest with a column of images, one of captions, and maybe one of splits."""
    columns = {
        "image": Column(_IMAGE_NAMES, recipe.image_column),
        "caption": Column(_CAPTION_NAMES, recipe.caption_column),
    }
    table = read_table(source, lines, columns.values())
    indices = [*table.find(columns), Column(["split"]).named_in(table.names)]
    for number, (path, cell, split) in table.pick(indices):
        if not path:
            raise BadInput(f"{source}:{number}: the row names no image")
        yield from ((path, caption, split.lower()) for caption in _captions_in(cell))


def _captions_in(cell: str) -> list[str]:
    """Return a cell's captions: those of a JSON list, or else the cell itself."""
    try:
        values = json.loads(cell) if cell.startswith('["') else [cell]
    except (ValueError, RecursionError):
        return [cell]
    return list(map(str, values))


def hold_out(
    examples: Sequence[Example], dev: Sequence[Example] | None, recipe: CaptionRecipe
) -> tuple[Sequence[Example], Sequence[Example] | None]:
    """Return the training and dev examples, taking the file's own validation images out of
    training.

    Those are the dev set, unless `dev` is given and is not a test split.
    """
    own = [one for one in examples if one.split == "val"]
    if not own or len(own) == len(examples):
        return examples, dev
    train = [one for one in examples if one.split != "val"]
    return train, own if dev is None or dev[0].split == "test" else dev


def pack(source: str, recipe: CaptionRecipe, folder: str) -> Pack:
    """List what to upload for a remote job: the images, and a manifest that names them by
    number."""
    files: list[tuple[str, str | bytes]] = []
    rows = []
    for number, one in enumerate(read_examples(source, recipe, training=folder == "train")):
        files.append((f"{folder}/{(name := f'{number // 1000}/{number}')}", one.path))
        rows += [
            json.dumps({"image": name, "caption": c, "split": one.split}) for c in one.captions
        ]
    files.append((manifest := f"{folder}/images.jsonl", "\n".join(rows).encode()))
    overrides = ["image_column=", "caption_column=", "image_folder=", f"encoding={UTF_8}"]
    return Pack(manifest, files, overrides)


def pack_pretrained(recipe: CaptionRecipe) -> Pack:
    """List the pretrained encoder's files to upload, since a remote job downloads nothing."""
    here = hub.encoder_folder(recipe.encoder)
    there = f"encoder/{Path(recipe.encoder).resolve().name}"
    files = [(f"{there}/{name}", str(here / name)) for name in hub.FILES]
    return Pack(there, files, [f"encoder={there}"])


def read_inputs(source: str, recipe: CaptionRecipe) -> Iterator[Input]:
    """Yield an image file as the one input to caption."""
    yield Input(partial(Image.read, source), lambda result: result.text + "\n")


def read_chunks(source: str, recipe: CaptionRecipe) -> Iterator[Image]:
    """Yield an image file as the one chunk to stream."""
    yield Image.read(source)


def evaluate(examples: Sequence[Example], predict: Predict) -> Scores:
    """Caption the images, and return BLEU against their reference captions."""
    results = predict(Image.read(one.path) for one in examples)
    return caption_scores([result.text for result in results], [one.captions for one in examples])
