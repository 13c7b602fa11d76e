import json
import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import Mock

import pytest
import tiny
from calling import abandoned, body
from live import PATIENCE, serving
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b> &amp; **é😀**"

PHONE, DESKTOP = {"width": 320, "height": 640}, {"width": 1366, "height": 768}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")
expect.set_options(timeout=PATIENCE * 1000)


class Share(tiny.RedShare):
    description = MARKUP


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert not errors


@pytest.fixture(scope="module")
def live(run):
    with serving(run, batch_size=2, max_queue=0, max_prompt_tokens=100) as live:
        yield live


@pytest.fixture(scope="module")
def two_dials(base, tmp_path_factory):
    folder = tiny.train_toy(base, tmp_path_factory.mktemp("two"), ["word_count", Share()], max_steps=2)
    with serving(folder, [Share()]) as live:
        yield live


def fill_in(page, live, prompt="the cat?", words=20):
    page.goto(live.url)
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("word_count value").fill(str(words))
    page.get_by_label("Single pass").check()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).first.click()


def cards(page, count):
    """Waits for this many finished answers, and returns the newest."""
    expect(page.get_by_role("status").filter(has_text=" s.")).to_have_count(count)
    return page.get_by_role("article").first


def cells(card):
    rows = [row.locator("th, td").all_inner_texts() for row in card.locator("tbody tr").all()]
    return [[" ".join(cell.split()) for cell in row] for row in rows]


def sent_controls(page):
    with page.expect_request("**/completions") as sent:
        page.keyboard.press("Control+Enter")
    return sent.value.post_data_json["controls"]


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_the_keyboard_alone_gets_an_answer_and_nothing_comes_from_elsewhere(page, live, model):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(live.url)
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.keyboard.type("the cat?")
    for key in ["Tab", "Tab", "End", "ArrowLeft", "ArrowLeft", "Tab", "Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    card = cards(page, 1)
    assert cells(card) == [["word_count", "18", "18", "met accepts only 18"]]
    expect(card.get_by_role("status")).to_contain_text("It ended properly.")
    assert card.locator(".text").text_content() == model.generate("the cat?", {"word_count": 18}).text

    for key in [*["Shift+Tab"] * 4, "ArrowLeft", "Control+Enter"]:
        page.keyboard.press(key)
    free = model.generate("the cat?")
    assert cells(cards(page, 2)) == [["word_count", "off", str(free.achieved["word_count"]), ""]]
    assert urls and all(url.startswith(f"{live.url}/") for url in urls)


def test_caps_and_ranges_have_controls_and_can_be_typed(page, live):
    fill_in(page, live, words=12)
    page.get_by_label("At most").check()
    assert sent_controls(page) == {"word_count": [None, 12]}
    assert cells(cards(page, 1))[0][1::2] == ["at most 12", "met accepts at most 12"]
    page.get_by_label("Between").check()
    page.get_by_label("word_count from value").fill("8")
    assert sent_controls(page) == {"word_count": [8, 12]}
    cards(page, 2)
    typed = {"<=6": [None, 6], ":7": [None, 7], "4:6": [4, 6], ">= 15": [15, None]}
    for count, (text, target) in enumerate(typed.items(), 3):
        page.get_by_label("Off").check()
        page.get_by_label("word_count value").press_sequentially(text)
        assert sent_controls(page) == {"word_count": target}
        expect(page.get_by_label("Between" if target[0] else "At most")).to_be_checked()
        cards(page, count)

    page.get_by_label("Exactly").check()
    box = page.get_by_label("word_count value")
    for text in ("1,2", "4-6", "<6", "six", "", "99999"):
        box.fill(text)
        press(page, "Generate")
        expect(box).to_be_focused()
        assert "Enter a number from 1 to" in box.evaluate("box => box.validationMessage")
    assert page.get_by_role("article").count() == 6


def test_a_slider_spans_the_usual_range_and_its_box_takes_all_that_may_be_asked(page, live):
    listing = live.http.get("/v1/models").json()
    listing["data"][0]["controls"]["word_count"]["max"] = 8000
    page.route("**/models", lambda route: route.fulfill(json=listing))
    fill_in(page, live, words=8000)
    expect(page.get_by_role("slider")).to_have_attribute("max", "20")
    assert sent_controls(page) == {"word_count": 8000}


def test_text_appears_as_it_is_written_and_stop_frees_the_slot(page, live):
    fill_in(page, live)
    with live.held(after=5):
        press(page, "Generate")
        expect(page.locator(".text")).to_contain_text(" ")
        live.wait_for(running=1)
        press(page, "Stop")
        expect(page.get_by_role("status")).to_have_text("Single pass mode. Stopped.")
        live.wait_for(running=0)
    expect(page.get_by_role("button", name="Generate")).to_be_focused()
    with live.held(after=5):
        press(page, "Generate")
        live.wait_for(running=1)
        page.get_by_label("word_count value").fill("7")
        press(page, "Generate")
    card = cards(page, 1)
    assert cells(card) == [["word_count", "7", "7", "met accepts only 7"]]
    assert len(card.locator(".text").text_content().split()) == 7


def test_untouched_dials_are_off_each_verdict_has_its_band_and_all_fits_a_phone(page, two_dials):
    page.set_viewport_size(PHONE)
    fill_in(page, two_dials, words=4)
    assert sent_controls(page) == {"word_count": 4}
    assert cells(cards(page, 1))[1][1::2] == ["off", ""]
    assert page.locator(".description").last.text_content() == MARKUP

    lower, upper = two_dials.model.dials["red_share"].trained
    slider = page.get_by_role("slider", name="red_share")
    most = float(slider.get_attribute("max"))
    assert lower <= float(slider.get_attribute("min")) < most <= upper
    slider.press("End")
    controls = {"word_count": 4, "red_share": most}
    assert sent_controls(page) == controls
    expected = two_dials.model.generate("the cat?", controls, decoding="single-pass")
    card = cards(page, 2)
    assert "red_share" in expected.missed
    assert [row[0] for row in cells(card) if row[3].startswith("missed")] == expected.missed
    assert cells(card)[1][3] == f"missed accepts {most - 0.05:g} to {most + 0.05:g}"
    card.get_by_text("This request as").click()
    page.get_by_label("Between").first.check()
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]


def test_answers_stay_side_by_side_with_their_settings_through_a_reload(page, live):
    page.set_viewport_size(DESKTOP)
    fill_in(page, live, words=5)
    press(page, "Generate")
    first = cards(page, 1).locator(".text").text_content()
    page.get_by_label("Prompt").fill("the dog?")
    page.get_by_label("word_count value").fill("8:12")
    page.get_by_label("Search").check()
    expect(page.get_by_text("goes back to try other words")).to_be_visible()
    press(page, "Generate")
    cards(page, 2)
    before = page.locator("#answers").inner_text()
    page.reload()
    cards(page, 2)
    assert page.locator("#answers").inner_text() == before
    expect(page.get_by_label("Prompt")).to_have_value("the dog?")
    expect(page.get_by_label("word_count from value")).to_have_value("8")
    expect(page.get_by_label("Search")).to_be_checked()
    new, old = page.get_by_role("article").all()
    assert new.bounding_box()["y"] == old.bounding_box()["y"]

    press(old, "Copy")
    expect(old.get_by_text("Copied")).to_be_visible()
    assert clipboard(page) == first
    press(old, "Use these settings")
    press(old, "Remove")
    assert sent_controls(page) == {"word_count": 5}
    assert cards(page, 2).locator(".text").text_content() == first


def test_model_output_stays_text_and_a_broken_stream_is_reported(page, live):
    chunk = json.dumps({"choices": [{"delta": {"content": MARKUP}}]})
    page.route("**/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\n"))
    fill_in(page, live, prompt=MARKUP)
    press(page, "Generate")
    expect(page.get_by_role("alert")).to_contain_text("broke off")
    assert page.locator(".text").text_content() == page.locator(".prompt").text_content() == MARKUP
    assert page.locator("img, b").count() == 0 and page.title() == "ctrlkit"


@pytest.mark.parametrize("size", [PHONE, DESKTOP])
def test_a_refusal_a_full_queue_or_a_failed_decode_is_in_view_and_loses_nothing(
    page, live, size, monkeypatch
):
    def fails_with(message):
        press(page, "Generate")
        page.mouse.wheel(0, 2000)
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        expect(page.locator(".text")).to_have_text([text])

    page.set_viewport_size(size)
    fill_in(page, live)
    press(page, "Generate")
    text = cards(page, 1).locator(".text").text_content()
    page.get_by_label("Prompt").fill("red " * 200)
    fails_with("up to 100 tokens")
    page.get_by_label("Prompt").fill("the cat?")
    with live.held(), abandoned(live.url, body(n=2)):
        live.wait_for(running=2)
        fails_with("The server is busy")
    live.wait_for(running=0)
    with monkeypatch.context() as patch:
        patch.setattr(live.model.engine._runner, "step", Mock(side_effect=MemoryError))
        fails_with("Decoding failed")
    press(page, "Generate")
    cards(page, 2)
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_page_asks_for_the_key_and_its_code_repeats_the_request_without_showing_it(page, run):
    with serving(run, api_key="s3cret") as live:
        page.goto(live.url)
        page.get_by_label("API key").fill("guess")
        press(page, "Unlock")
        expect(page.get_by_role("alert")).to_contain_text("wrong")
        page.get_by_label("API key").fill("s3cret")
        press(page, "Unlock")
        page.get_by_label("Prompt").fill('it\'s "$HOME" `null` \\n é😀\nthe cat?')
        page.get_by_label("word_count value").fill(":9")
        press(page, "Generate")
        text = cards(page, 1).locator(".text").text_content()
        assert "s3cret" not in page.content() + page.evaluate("JSON.stringify(sessionStorage)")

        def output(button, *command):
            press(page, button)
            expect(page.get_by_label(button)).to_have_text("Copied")
            env = os.environ | {"CTRLKIT_API_KEY": "s3cret", "no_proxy": "127.0.0.1"}
            return subprocess.check_output([*command, clipboard(page)], env=env, text=True)

        page.get_by_text("This request as").click()
        assert output("Copy Python", sys.executable, "-c").startswith(f"{text}\n{{'word_count':")
        reply = json.loads(output("Copy curl", "sh", "-c"))
        expected = live.model.generate(page.get_by_label("Prompt").input_value(), {"word_count": ":9"})
        assert reply["choices"][0]["message"]["content"] == text == expected.text
        assert reply["controls"] == expected.controls
        assert reply["usage"]["prompt_tokens"] == expected.prompt_tokens


def test_another_page_in_the_same_browser_cannot_start_an_answer(page, live, tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    send = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(() => {}, () => {})"
    with live.held(after=1000), page.expect_response("**/completions") as answered:
        page.evaluate(send, [f"{live.url}/v1/chat/completions", json.dumps(body())])
    assert answered.value.status == 403 and not live.batches
