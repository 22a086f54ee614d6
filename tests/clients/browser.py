"""The console and the JavaScript client in headless Chromium, whose microphone plays a recording."""

import os
import re
import shutil
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

from fixtures.environment import ROOT
from fixtures.images import image_bytes, picture
from fixtures.models import make_forecaster
from fixtures.processes import Console, Server, free_address
from fixtures.series import measurements
from fixtures.text import column_text
from recurra.client import Client, Image, JobSpec, Trainer
from recurra.series.tables import as_tensors
from recurra.store.store import Store

MARKUP = '<img src=x onerror="document.title=1"> <b>bold</b> &amp;'
SPOKEN = "enter four one two nine eight seven"
TOKEN = "a-token-that-stays-in-the-console"
TINY = "caption classify-step classify_series forecast generate graph imported tree"
STALE = re.compile("stale")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    store, tiny = (
        Store(shutil.copytree(ROOT / "models", folder / "models")),
        Store(ROOT / "tests/formats/1"),
    )
    for name in TINY.split():
        store.publish(name, tiny.read(name, 1).with_manifest(credit=MARKUP, description=MARKUP))
    store.publish("classify-step", tiny.read("classify-step", 1), promote=False)
    store.publish("forecast", make_forecaster(horizon=12)[1])
    store.publish("simulator", make_forecaster(simulate=True)[1])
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


@contextmanager
def console_page(browser, url):
    """Open the console. It must raise no error, make no markup of text, and call only `/v1`."""
    page, faults = browser.new_page(viewport={"width": 1200, "height": 800}), []
    allowed = re.compile(rf"blob:.*|{re.escape(url)}/(v1/.*|[\w.-]*)")
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: allowed.fullmatch(sent.url) or faults.append(sent.url))
    page.goto(url)
    yield page
    assert (faults, page.title()) == ([], "Recurra")
    assert page.locator("main img:not(.picture img)").count() == 0
    page.close()


@pytest.fixture
def page(browser, services):
    with console_page(browser, services[2].address) as opened:
        yield opened


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def choose(page, name):
    page.locator("#models b").get_by_text(name, exact=True).click()
    expect(page.locator("#trying")).to_have_text(name)


def give_file(page, file):
    with page.expect_file_chooser() as asked:
        page.get_by_role("button", name="Choose").click()
    asked.value.set_files(file)


def expect_current_answer(page):
    expect(page.locator("#answer")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#problem")).to_be_empty()
    expect(page.locator("#answer")).not_to_have_class(STALE)


def overflows(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def test_a_model_says_what_it_does_with_its_limits_and_named_scores(page):
    expect(page.locator("#models")).to_contain_text("en-speech transcribe · word error rate 4.4%")
    choose(page, "en-zh")
    expect(page.locator("#summary")).to_contain_text(re.compile("^Translates.*English to Chinese"))
    expect(page.locator("#limits")).to_contain_text("over 128 subwords")
    expect(page.locator("#about")).to_contain_text("Dev scores, on 500 sentences")
    expect(page.locator("#scores > div")).to_have_text(["BLEU44.34", "chrF38.1"])
    press(page, "Example")
    expect(page.locator("#answer")).to_have_text("我喜欢狗。车站在哪里？")


def test_every_model_is_reachable_and_answers_its_example_in_320_pixels(page, services):
    page.set_viewport_size({"width": 320, "height": 640})
    with Client(services[0].address) as client:
        names = [info.name for info in client.models()]
    expect(page.locator("#models button")).to_have_count(len(names))
    assert page.locator("#models").evaluate("list => list.scrollHeight <= list.clientHeight")
    for name in names:
        choose(page, name)
        expect(page.locator("#limits li").first).to_be_visible()
        press(page, "Example")
        expect(page.locator("#answer")).not_to_be_empty()
        expect_current_answer(page)
        assert not overflows(page), name


def test_labels_appear_as_one_types_and_follow_edits(page):
    choose(page, "en-pos")
    page.clock.install()
    page.clock.pause_at(2e9)  # so that no pause in typing ends the text
    page.get_by_label("Input").press_sequentially("They can swim")
    expect(page.locator(".provisional .token")).to_have_text(["TheyPRON", "canAUX", "swimVERB"])
    expect(page.locator("#answer")).not_to_have_class(STALE)
    page.get_by_label("Input").fill("Dogs bark.")
    page.clock.resume()
    expect(page.locator("#answer > :first-child .token")).to_have_text(
        ["DogsNOUN", re.compile("bark"), ".PUNCT"]
    )


def test_each_label_has_its_own_colour(page):
    choose(page, "en-pos")
    page.get_by_label("Input").fill(
        "Oh, Ann can't buy two very old cars in Rome for $5, and she knows that we left."
    )
    expect_current_answer(page)
    pairs = page.locator(".token").evaluate_all(
        "chips => chips.map(chip => [chip.lastChild.textContent, getComputedStyle(chip).borderBottomColor])"
    )
    labels, colours = map(set, zip(*pairs, strict=True))
    assert len(labels) == len(colours) == len(set(map(tuple, pairs))) >= 14


def test_markup_stays_text_and_text_outlives_a_change_of_model(page):
    choose(page, "en-pos-live")
    page.get_by_label("Input").fill(MARKUP)
    expect_current_answer(page)
    assert "".join(page.locator(".token > span").all_text_contents()) == MARKUP.replace(" ", "")
    choose(page, "en-speech")
    choose(page, "generate")
    expect(page.get_by_label("Input")).to_have_value(MARKUP)
    expect(page.locator("#credit")).to_have_text(MARKUP)
    expect(page.locator("#summary")).to_contain_text(MARKUP)
    expect(page.locator("#answer")).to_have_text(re.compile(re.escape(MARKUP) + r"\s*\S"))


def test_any_version_gives_its_classes(page, services):
    choose(page, "classify-step")
    expect(page.locator("#versions option")).to_have_text(["version 2", "version 1 (live)"])
    page.get_by_label("Input").fill("the old dog")
    with page.expect_websocket(lambda socket: "classify-step%402" in socket.url):
        page.get_by_label("Version").select_option("2")
    with Client(services[0].address) as client:
        result = client.predict("classify-step@2", "the old dog")
    wanted = f"{result.label}{100 * round(result.score, 4):.1f}%"
    expect(page.locator(".probability").first).to_have_text(wanted)


def test_an_answer_dims_when_its_input_changes_or_fails(page):
    choose(page, "imported")
    page.get_by_label("Input").fill('{"x": [1, 2], "row": 1}')
    press(page, "Run")
    expect(page.locator("#answer dl > div").first).to_have_text("y[103]")
    page.get_by_label("Input").fill('{"x": [1], "row": 9}')
    expect(page.locator("#answer")).to_have_css("opacity", "0.35")
    expect(page.locator("#status")).to_contain_text("Press Run")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#problem")).to_contain_text("failed on this input")
    expect(page.locator("#answer")).to_have_class(STALE)


def test_a_forecast_is_drawn_from_typed_rows_or_a_file(page, services):
    def points(shape):
        return len(re.findall("[ML]", page.locator(f"path.{shape}").first.get_attribute("d")))

    def expect_the_models_forecast():
        expect_current_answer(page)
        expect(page.locator("#answer figcaption b")).to_have_text(["a", "b"])
        for caption, wanted in zip(
            page.locator("#answer figcaption small").all_text_contents(), first_rows.T, strict=True
        ):
            assert list(map(float, re.findall(r"-?[\d.]+", caption))) == pytest.approx(
                wanted, rel=1e-3
            )
        assert (points("history"), points("forecast"), points("interval")) == (
            30,
            1 + 12,
            2 * (1 + 12),
        )

    rows = list(measurements(30))
    with Client(services[0].address) as client:
        arrays = client.predict("forecast", as_tensors(history=rows)).arrays()
    first_rows = np.array([arrays[part][0] for part in ("forecast", "low", "high")])
    choose(page, "forecast")
    page.get_by_label("Input").fill("\n".join(" ".join(map(str, row)) for row in rows))
    press(page, "Run")
    expect_the_models_forecast()
    expect(page.locator(".legend span")).to_have_text(["History", "Forecast", "90% interval"])

    page.get_by_label("Input").fill("1, 2")
    press(page, "Run")
    expect(page.locator("#problem")).to_contain_text("A row has 3 values (a, b, u), not 2")

    # The file has its newest row first, and its columns in another order.
    lines = [f"2024-01-{day:02},{u},{b},{a}" for day, (a, b, u) in enumerate(rows, 1)]
    table = "\n".join(["date,u,b,a", *lines[::-1]]).encode()
    give_file(page, {"name": "days.csv", "mimeType": "text/csv", "buffer": table})
    expect(page.locator("#status")).to_contain_text("days.csv")
    expect_the_models_forecast()

    choose(page, "simulator")
    press(page, "Example")
    expect_current_answer(page)
    assert (points("history"), points("forecast")) == (48, 48)


def test_a_tree_is_nested_boxes(page):
    choose(page, "tree")
    press(page, "Example")
    expect(page.locator(".tree .token .token .token .token > span")).to_have_text(["very", "good"])
    expect(page.locator(".probability")).to_have_count(2)


def test_an_image_is_shown_and_captioned(page, services):
    choose(page, "caption")
    file = {"name": "a.png", "mimeType": "image/png", "buffer": image_bytes(picture("red"))}
    give_file(page, file)
    with Client(services[0].address) as client:
        expect(page.locator("#answer")).to_have_text(
            client.predict("caption", Image(file["buffer"])).text
        )
    expect(page.locator(".picture img")).to_have_js_property("naturalWidth", 48)


def test_the_same_file_is_taken_twice_and_an_empty_answer_says_so(page, tmp_path):
    choose(page, "en-speech")
    soundfile.write(path := tmp_path / "take.wav", [0.0] * 8000, 16_000)
    give_file(page, path)
    expect(page.locator("#status")).to_have_text("The answer for take.wav is empty.")
    expect(page.locator("[type=file]")).to_have_value("")  # else a browser reports no change
    soundfile.write(path, *soundfile.read(ROOT / "examples/spoken.flac"))
    give_file(page, path)
    expect(page.locator("#answer div")).to_have_text(
        [SPOKEN, "repeat", "twenty six fifty three", "stop"]
    )
    give_file(page, ROOT / "README.md")
    expect(page.locator("#problem")).to_contain_text("not a WAV")


def test_speech_from_the_example_and_from_the_microphone(page):
    choose(page, "en-speech")
    press(page, "Example")
    expect(page.locator("#answer")).to_have_text(SPOKEN)
    press(page, "Record")
    expect(page.get_by_role("button", name="Stop")).to_be_focused()
    expect(page.locator("#answer .provisional")).to_be_attached()
    # A busy machine drops some of a live microphone's samples, so any of its phrases will do.
    expect(page.locator("#answer")).to_contain_text(
        re.compile("four one|nine eight|twenty six|fifty three")
    )
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Record", exact=True)).to_be_focused()
    expect_current_answer(page)


def test_a_new_job_is_followed_and_the_keyboard_keeps_its_place(page, services):
    def line(curve):
        return page.locator(f"#curve-{curve} path")

    address = services[1].address
    expect(page.locator("#jobs-note code")).to_have_text(
        f"recurra train tag --train FILE --name NAME --server {address}"
    )
    with Trainer(address) as trainer:
        upload = trainer.upload(
            [("good", column_text(300).encode()), ("bad", b"a\tA\n<img src=x>\nb\tB")]
        )
        trainer.submit(JobSpec("tag", "broken", "bad", upload=upload))
        (first := page.get_by_role("button", name="1 broken")).focus()
        overrides = ["hidden=16", "epochs=900", "patience=900"]
        job = trainer.submit(JobSpec("tag", "mine", "good", upload=upload, overrides=overrides))
        expect(page.locator("#watching")).to_have_text("2 mine")
        facts = [
            "Staterunning",
            r"Epoch\d+ of 900",
            r"Time leftup to \d+ (s|min|h)",
            r"Dev accuracy[\d.]+%",
        ]
        expect(page.locator("#progress > div")).to_have_text(list(map(re.compile, facts)))
        for curve in ("loss", "score", "gradient_norm"):
            expect(line(curve)).to_have_attribute("d", re.compile(r"(L[^L]+){2}"))
        expect(line("loss")).not_to_have_attribute("d", line("loss").get_attribute("d"))
        expect(page.locator("#jobs progress")).to_be_visible()
        trainer.cancel(job.id)
    page.set_viewport_size({"width": 320, "height": 640})
    assert not overflows(page)
    expect(first).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#job-error")).to_contain_text("<img src=x>")


@pytest.fixture
def start_server(tmp_path, monkeypatch):
    """Gives a function that starts a server of one model, with a token, always on the same ports."""
    shutil.copytree(ROOT / "models/en-pos-live", tmp_path / "en-pos-live")
    monkeypatch.setenv("RECURRA_INFERENCE_TOKEN", TOKEN)
    addresses = {"listen": free_address(), "http": free_address()}
    with ExitStack() as servers:
        yield lambda: servers.enter_context(Server(tmp_path, **addresses))


def test_a_hung_server_is_reported_and_the_input_runs_again_when_one_is_back(browser, start_server):
    server = start_server()
    with (
        Console("--server", server.address, "--trainer", free_address()) as console,
        console_page(browser, console.address) as page,
    ):
        expect(page.locator("#jobs-note")).to_have_text(
            "No trainer answers. Start one withrecurra trainer"
        )
        page.get_by_label("Input").fill("Dogs bark.")
        expect_current_answer(page)
        for path in ("/", "/v1/models", "/v1/models/en-pos-live", "/v1/jobs"):
            response = page.request.get(console.address + path)
            assert TOKEN not in f"{response.headers}{response.text()}"
        page.clock.install()
        server.process.suspend()
        try:
            page.get_by_label("Input").fill("Cats purr.")
            expect(page.locator("#answer")).to_have_class(STALE)
            expect(page.locator("#status")).to_have_text("Waiting for the server…")
            page.clock.fast_forward(4000)
            expect(page.locator("#problem")).to_contain_text("not answering")
        finally:
            server.process.kill()
        expect(page.locator("#models-note code")).to_have_text("recurra serve")
        page.get_by_label("Input").fill("Birds sing.")
        expect(page.locator("#problem")).to_contain_text("will run again")
        expect(page.locator("#answer.stale .token > span")).to_have_text(["Dogs", "bark", "."])
        start_server()
        expect(page.locator("#answer:not(.stale) .token > span")).to_have_text(
            ["Birds", "sing", "."]
        )
        expect_current_answer(page)
        expect(page.get_by_label("Input")).to_be_focused()


def test_a_stream_straight_to_a_server_survives_its_death(browser, start_server):
    words = [f"{word} " for word in ("Dogs 🐕 love old shoes, and they can fish. " * 6).split()]
    server, page = start_server(), browser.new_page()
    page.goto(f"{server.http_url}/v1/health")
    page.evaluate(
        """async ([token, words]) => {
            const { Client } = await import("/v1/client.js");
            window.client = new Client(location.origin, { token });
            window.stream = client.open("en-pos-live");
            window.tokens = [];
            window.reading = (async () => {
                for await (const { final } of stream) tokens.push(...final.flatMap((one) => one.tokens));
            })();
            for (const word of words) await stream.send(word);
            while (stream.pending) await new Promise((resolve) => setTimeout(resolve, 10));
        }""",
        [TOKEN, words[:20]],
    )
    assert page.evaluate("tokens.length") > 0
    server.process.kill()
    server.process.wait()
    page.evaluate(
        "words => { words.forEach((word) => stream.send(word)); stream.close(); }", words[20:]
    )
    start_server()
    got, reconnections = page.evaluate("reading.then(() => [tokens, stream.reconnections])")
    whole = page.evaluate("text => client.predict('en-pos-live', text)", "".join(words))
    assert (got, reconnections) == (whole["results"][0]["tokens"], 1)
    page.close()
