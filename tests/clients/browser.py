"""The console in headless Chromium, whose microphone plays a recording."""

import os
import re
import shutil

import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.models import make_captioner, make_classifier, make_generator, make_graph, make_tree
from fixtures.onnx_models import make_total
from fixtures.processes import Console, Server
from fixtures.text import column_text
from recurra.client import Client, Image, JobSpec, Trainer
from recurra.store.store import Store

MARKUP = '<img src=x onerror="document.title=1"> <b>bold</b> &amp;'
SPOKEN = "enter four one two nine eight seven"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    store = Store(shutil.copytree(ROOT / "models", folder / "models"))
    store.publish("trees", make_tree()[1])
    store.publish("graphs", make_graph(target="hub")[1])
    store.publish("sees", make_captioner()[1])
    store.publish("sums", make_total())
    store.publish("writes", make_generator(units="words")[1].with_manifest(credit=MARKUP))
    store.publish("sorts", make_classifier(bidirectional=False)[1])
    store.publish("sorts", store.read("sorts", 1), promote=False)
    with (
        Server(store.root) as server,
        Server(store.root, "--state", folder / "state", service="trainer") as trainer,
        Console("--server", server.address, "--trainer", trainer.address) as console,
    ):
        yield server, trainer, console


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    microphone = tmp_path_factory.mktemp("microphone") / "spoken.wav"
    soundfile.write(microphone, *soundfile.read(ROOT / "examples/spoken.flac"))
    flags = ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
    flags += [f"--use-file-for-fake-audio-capture={microphone}%noloop", "--disable-quic"]
    with sync_playwright() as playwright:
        path = os.environ.get("CHROMIUM") or shutil.which("chromium")
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, services, request):
    """It must raise no error and load nothing from elsewhere. SCREENSHOTS names a folder for them."""
    page, faults, url = (
        browser.new_page(viewport={"width": 1100, "height": 720}),
        [],
        services[2].address,
    )
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on(
        "request",
        lambda sent: sent.url.removeprefix("blob:").startswith(url) or faults.append(sent.url),
    )
    page.goto(url)
    yield page
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{request.node.name}.png", full_page=True)
    assert (faults, page.title(), page.locator("main img:not(.picture)").count()) == (
        [],
        "Recurra",
        0,
    )
    page.close()


def choose(page, reference):
    page.get_by_role("button", name=reference).first.click()
    expect(page.locator("#trying")).to_have_text(reference)


def test_versions_and_scores_are_listed(page):
    expect(page.locator("#models")).to_contain_text(
        re.compile(r"en-pos@1tag · live.*accuracy\s9\d")
    )
    expect(page.locator("#models")).to_contain_text(
        re.compile(r"sorts@2classify(?! · live).*sorts@1classify · live")
    )


def test_labels_appear_as_one_types_and_follow_edits(page):
    choose(page, "en-pos@1")
    page.clock.install()
    page.clock.pause_at(2e9)  # so that no pause in typing ends the text
    page.get_by_label("Input").press_sequentially("They can swim")
    expect(page.locator(".provisional .token")).to_have_text(["TheyPRON", "canAUX", "swimVERB"])
    page.get_by_label("Input").fill("Dogs bark.")
    page.clock.resume()
    expect(page.locator("#answer > :first-child .token")).to_have_text(
        ["DogsNOUN", re.compile("bark"), ".PUNCT"]
    )


def test_markup_stays_text(page):
    choose(page, "en-pos-live@1")
    page.get_by_label("Input").fill(MARKUP)
    words = page.locator(".token > span")
    expect(words.last).to_contain_text(";")
    assert "".join(words.all_text_contents()) == MARKUP.replace(" ", "")
    choose(page, "writes@1")
    expect(page.locator("#credit")).to_have_text(MARKUP)
    page.get_by_label("Input").fill(MARKUP)
    page.get_by_role("button", name="Write", exact=True).click()
    expect(page.locator("#answer")).to_have_text(re.compile(re.escape(MARKUP) + r"\s*\S"))


def test_translation_classes_and_tensors(page, services):
    choose(page, "en-zh@1")
    page.get_by_label("Input").press_sequentially("I like dogs. Where is the station?")
    expect(page.locator("#answer")).to_have_text("我喜欢狗。车站在哪里？")
    choose(page, "sorts@2")
    page.get_by_label("Input").fill("the old dog")
    with Client(services[0].address) as client:
        result = client.predict("sorts", "the old dog")
    expect(page.locator(".share").first).to_have_text(
        f"{result.label}{100 * round(result.score, 4):.1f}%"
    )
    choose(page, "sums@1")
    for text, place, wanted in [
        ('{"x": [1, 2], "row": 1}', "#answer", '"y":[103]'),
        ('{"x": [1], "row": 9}', "#problem", "failed on this input"),
    ]:
        page.get_by_label("Input").fill(text)
        page.get_by_role("button", name="Run").click()
        expect(page.locator(place)).to_contain_text(wanted)


def test_graphs_and_trees(page):
    choose(page, "graphs@1")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".token > span")).to_have_text(["0", "1", "2"])
    choose(page, "trees@1")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".tree .token .token .token .token > span")).to_have_text(["very", "good"])
    expect(page.locator(".share")).to_have_count(2)


def test_an_image_is_shown_and_captioned(page, services):
    choose(page, "sees@1")
    file = {"name": "a.png", "mimeType": "image/png", "buffer": image_bytes(picture("red"))}
    page.get_by_label("An image").set_input_files(file)
    with Client(services[0].address) as client:
        expect(page.locator("#answer")).to_have_text(
            client.predict("sees", Image(file["buffer"])).text
        )
    expect(page.locator(".picture")).to_have_js_property("naturalWidth", 48)


def test_speech_from_a_file_and_from_the_microphone(page):
    choose(page, "en-speech@1")
    page.get_by_label("A recording").set_input_files(ROOT / "README.md")
    expect(page.locator("#problem")).to_contain_text("not a WAV")
    page.get_by_label("A recording").set_input_files(ROOT / "examples/spoken.flac")
    expect(page.locator("#answer div")).to_have_text(
        [SPOKEN, "repeat", "twenty six fifty three", "stop"]
    )
    page.get_by_role("button", name="Record", exact=True).click()
    expect(page.locator("#answer")).not_to_contain_text("stop")
    # A busy machine drops some of a live microphone's samples, so any of its phrases will do.
    expect(page.locator("#answer")).to_contain_text(
        re.compile("four one|nine eight|twenty six|fifty three")
    )
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Record", exact=True)).to_be_enabled()


def test_a_jobs_curves_grow_and_its_error_stays_text(page, services):
    def points(curve):
        return page.locator(f"#curve-{curve} polyline")

    with Trainer(services[1].address) as trainer:
        upload = trainer.upload(
            [("good", column_text(300).encode()), ("bad", b"a\tA\n<img src=x>\nb\tB")]
        )
        trainer.submit(JobSpec("tag", "broken", "bad", upload=upload))
        overrides = ["hidden=16", "epochs=900", "patience=900"]
        job = trainer.submit(JobSpec("tag", "mine", "good", upload=upload, overrides=overrides))
        expect(page.locator("#jobs .problem").last).to_contain_text("<img src=x>")
        page.get_by_role("button", name="2 mine").click()
        for curve in ("loss", "score", "gradient_norm"):
            expect(points(curve)).to_have_attribute("points", re.compile(r"(\S+ ){4}"))
        expect(points("loss")).not_to_have_attribute(
            "points", points("loss").get_attribute("points")
        )
        expect(page.locator("#jobs progress")).to_be_visible()
        trainer.cancel(job.id)
        losses = [value for _, value in trainer.curves(job.id)["loss"]]
    assert losses[-1] < losses[0]
