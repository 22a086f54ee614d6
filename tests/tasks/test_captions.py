"""Captions: images as cameras save them, through a frozen encoder and the translator's search."""

import json
import re
import struct
import zlib

import grpc
import numpy as np
import PIL.Image
import pytest
import torch

from fixtures.images import COLOURS, image_bytes, picture, write_encoder, write_pictures
from fixtures.models import make_captioner
from fixtures.processes import Server, recurra
from fixtures.results import finals, join_passages
from recurra.catalog.local import Local
from recurra.client import FLUSH, Client, Decoding, Image, errors
from recurra.core import limits
from recurra.metrics.bleu import caption_scores
from recurra.store.store import Store
from recurra.tasks.caption import data
from recurra.tasks.caption.pixels import opened, pixels
from recurra.tasks.caption.recipe import CaptionRecipe
from recurra.trainables.seq2seq import greedy
from recurra.v1 import inference_pb2 as pb
from recurra.v1.inference_pb2_grpc import InferenceStub

RED = picture("red")
FILES = [image_bytes(picture(colour, seed)) for colour in COLOURS for seed in range(3)]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    store, (trainable, bundle) = Store(tmp_path_factory.mktemp("captions")), make_captioner()
    store.publish("see", bundle)
    return store, trainable


@pytest.fixture(scope="module")
def address(made):
    with Server(made[0].root) as server:
        yield server.address
        assert "traceback" not in server.log().lower()


def seen(file):
    return pixels(opened(file), 32).astype(int)


def test_every_way_to_save_an_image_gives_the_same_pixels():
    turned, exif = RED.transpose(PIL.Image.Transpose.ROTATE_90), PIL.Image.Exif()
    exif[274] = 6
    for kind in ("JPEG", "PNG", "WEBP"):
        for file in (
            image_bytes(RED, kind, quality=95),
            image_bytes(turned, kind, exif=exif, quality=95),
        ):
            assert abs(seen(file) - seen(image_bytes(RED))).mean() < 9
    assert (
        abs(
            seen(image_bytes(RED.convert("CMYK"), "JPEG", quality=95)) - seen(image_bytes(RED))
        ).mean()
        < 9
    )
    grey = RED.convert("L")
    deep = PIL.Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    for image in grey, deep, grey.convert("LA"), grey.convert("P"):
        assert (seen(image_bytes(image)) == seen(image_bytes(grey.convert("RGB")))).all()
    clear = RED.convert("RGBA")
    clear.putalpha(0)
    assert (seen(image_bytes(clear)) == 255).all()
    assert (seen(image_bytes(PIL.Image.new("P", (1, 1)), transparency=0)) == 255).all()


def test_greedy_search_equals_pytorch(made):
    (store, trainable), recipe = made, Decoding(beam=1, max_tokens=12)
    local = Local(store.root, int8=False)
    vision = local._catalog.get("see").pipeline.vision
    x = torch.tensor(np.stack([vision.run(["y"], {"x": seen(f).astype("f")})[0] for f in FILES], 1))
    with torch.no_grad():
        network = trainable.network
        ids = greedy(network.decoder, *network.encode(x, torch.arange(len(FILES))), 13)
    texts = [one.text for one in local.predict_many("see", map(Image, FILES), decoding=recipe)]
    assert texts == list(map(trainable.target.decode, ids))
    assert len(set(texts)) > 1


def test_a_caption_streams_out_and_is_the_same_by_every_way(made, address):
    local = Local(made[0].root)
    large = image_bytes(picture("blue", size=(1500, 1200)), compress_level=0)  # past one message
    alone = [local.predict("see", Image(file)) for file in (*FILES, large)]
    with Client(address) as client:
        assert client.predict_many("see", map(Image, (*FILES, large))) == alone
        updates = client.stream(
            "see",
            [Image(FILES[0][:9]), Image(FILES[0][9:]), FLUSH, Image(FILES[4])],
            decoding=Decoding(beam=1),
        )
        passages = finals(updates)
        greedily = client.predict_many("see", map(Image, FILES[:5:4]), decoding=Decoding(beam=1))
    assert len(passages) > 4
    assert "".join(one.text for one in passages) == "\n".join(one.text for one in greedily)
    with grpc.insecure_channel(address) as channel:
        requests = [
            pb.StreamTextRequest(config={"model": "see"}),
            pb.StreamTextRequest(image=FILES[1]),
        ]
        responses = InferenceStub(channel).StreamText(iter(requests))
        assert "".join(p.text for one in responses for p in one.passages) == alone[1].text


def test_a_stream_outlives_its_server_in_the_middle_of_an_image(made):
    large = image_bytes(picture("green", size=(1500, 1200)), compress_level=0)
    with (
        Server(made[0].root) as first,
        Client(first.address) as client,
        client.open("see") as stream,
    ):
        got = []
        for part in [
            FILES[0],
            FLUSH,
            *(large[at : at + 2**20] for at in range(0, len(large), 2**20)),
        ]:
            stream.send(part if part is FLUSH else Image(part))
            while stream.pending:
                got += stream.receive().final
        first.process.kill()
        first.process.wait()
        with Server(made[0].root, listen=first.address):
            stream.close()
            got += finals(stream)
    assert join_passages(got) == join_passages(
        finals(Local(made[0].root).stream("see", [FILES[0], FLUSH, large]))
    )


def png_of(side):
    """Only its header says so."""
    header = b"IHDR" + struct.pack(">II", side, side) + FILES[0][24:29]
    return FILES[0][:12] + header + struct.pack(">I", zlib.crc32(header)) + FILES[0][33:]


@pytest.mark.parametrize(
    "given, message",
    [
        (Image(b"words", "a.png"), "a.png: not a JPEG, PNG or WebP"),
        (Image(b""), "input 2: the image is empty"),
        (Image(image_bytes(RED, "BMP")), "not a JPEG"),
        (Image(FILES[0][:-200]), "the image is broken"),
        (Image(png_of(2000)), "the image is broken"),
        (Image(png_of(8193)), "limit of 67,108,864 pixels: it is 8,193 by 8,193"),
        (Image(png_of(60_000)), "limit of 67,108,864 pixels"),
        (Image(bytes(limits.MAX_IMAGE_BYTES + 1)), "limit of 33,554,432 bytes"),
        ("a text", "takes an image, not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_gets_a_clear_error(address, given, message):
    with Client(address) as client, pytest.raises(errors.RecurraError, match=message):
        client.predict_many("see", [Image(FILES[0]), given])


def test_every_form_of_a_manifest_reads_alike(tmp_path):
    def read(text, training=False):
        (tmp_path / "list").write_text(
            text if isinstance(text, str) else json.dumps(text, indent=1)
        )
        return data.read_examples(str(tmp_path / "list"), CaptionRecipe(), training=training)

    write_pictures(tmp_path, 3)
    clean = read("image,caption\n0.jpg,One\n1.jpg,Two\n0.jpg,Again\n")
    assert clean[0] == (str(tmp_path / "images/0.jpg"), ["One", "Again"], "")
    notes = [{"image_id": n, "caption": c} for n, c in [(7, "One\n"), (8, "Two"), (7, "Again")]]
    coco = {
        "images": [{"id": 7 + n, "file_name": f"{n}.jpg"} for n in range(3)],
        "annotations": notes,
    }
    assert read(coco) == clean
    assert (
        read("\ufeffPhotos\r\nCaption;File name\r\nOne;0.jpg\r\nAgain;0.jpg\r\n;\r\nTwo;1.jpg")
        == clean
    )
    assert (
        read(
            '{"image": "0.jpg", "captions": ["One", "Again"]}\n{"image": "1.jpg", "captions": ["Two"]}'
        )
        == clean
    )
    with pytest.raises(errors.BadInput, match="caption for image 7, which it does not list"):
        read(coco | {"images": coco["images"][1:]})

    splits = "train", "val", "test"
    split = {"images": [{"filename": f"{n}.jpg", "split": s, "sentences": [{"raw": s}]} for n, s in enumerate(splits)]}  # fmt: skip
    parts = *data.hold_out(read(split, True), read(split), CaptionRecipe()), read(split)
    assert [[one.captions for one in part] for part in parts] == [[[name]] for name in splits]


def test_bleu_takes_every_caption_and_no_punctuation():
    captions = [["A dog runs in the park .", "Another one"], ["The cat's bowl is empty now."]]
    assert caption_scores(["a dog runs in the park", "The cat's bowl is empty now!"], captions)[
        "bleu"
    ] == pytest.approx(100)


def test_a_job_learns_from_an_uploaded_encoder_and_fine_tuning_needs_none(tmp_path):
    manifest, encoder = write_pictures(tmp_path, 48), write_encoder(tmp_path / "own", "resnet")
    models, sizes = ("--models", tmp_path / "models"), ["image_size=32", "hidden=32", "embedding=32", "learning_rate=0.02", "epochs=6"]  # fmt: skip
    with Server(
        models[1], "--state", tmp_path / "state", "--data", tmp_path, service="trainer"
    ) as trainer:
        train = "train", "caption", "--name", "m", "--server", trainer.address
        recurra(
            *train,
            "--train",
            manifest,
            *(p for one in [f"encoder={encoder}", *sizes] for p in ("--set", one)),
        )
        assert (
            "a job downloads nothing"
            in recurra(*train, "--train", "data:captions.csv", check=False).stderr
        )
    assert Local(models[1]).model("m").recipe["encoder"] == "own"
    (encoder / "model.safetensors").rename(encoder / "pytorch_model.bin")
    here = "train", "caption", "--name", "m", "--train", manifest, *models
    assert (
        "has no model.safetensors"
        in recurra(*here, "--set", f"encoder={encoder}", check=False).stderr
    )
    assert recurra(*here, "--from", "m", "--set", "epochs=1").stdout == "m@2\n"
    assert json.loads(recurra("eval", "m", manifest, "--json", *models).stdout)["bleu"] > 95
    files = [tmp_path / f"images/{n}.jpg" for n in range(3)]
    assert re.findall(r"A (\w+) half", recurra("predict", "m", *files, *models).stdout) == list(
        COLOURS
    )
    assert recurra("stream", "m", files[2], *models).stdout == "A blue half is on the left.\n"
