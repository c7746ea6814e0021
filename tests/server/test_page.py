"""The page at /, in Chromium."""

import itertools
import json
import re
import shutil
import threading
from contextlib import ExitStack

import pytest

import dotspec
from dotspec.engine.scheduler import Scheduler
from tests.server.live import STORY, running, user
from tests.server.scripted import write_scripted

pytestmark = pytest.mark.browser
OWN = re.compile(r"http://(127\.0\.0\.1|box\.test):")
COMPLETIONS = re.compile("completions")
UNREACHABLE = "The server cannot be reached"
LONG = "".join(f"w{number:04}\n " for number in range(40))
PHONE = {"width": 360, "height": 700}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        only_here = "--host-resolver-rules=MAP box.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, only_here, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    page = browser.new_page(has_touch=True)
    troubles = []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda request: OWN.match(request.url) or troubles.append(request.url))
    yield page
    page.close()
    assert not troubles


@pytest.fixture
def speaking(tmp_path, page):
    """Opens the page on a model that answers every message with the given text."""
    with ExitStack() as stack:

        def start(text, **settings):
            path = write_scripted(
                tmp_path / "model.gguf", {"#": text}, "{{ messages | map(attribute='content') | join }}#"
            )
            live = stack.enter_context(running(dotspec.load(path, backend="numpy"), **settings))
            page.goto(live.url)
            return live

        yield start


@pytest.fixture
def stalling(monkeypatch):
    """The engine takes three steps, and the rest once this is set."""
    resumed = threading.Event()
    steps = itertools.count()
    step = Scheduler.step

    def stalled(scheduler, jobs):
        assert next(steps) < 3 or resumed.wait(120)
        step(scheduler, jobs)

    monkeypatch.setattr(Scheduler, "step", stalled)
    yield resumed
    resumed.set()


def begin(page, message):
    page.fill("#message", message)
    page.press("#message", "Enter")


def send(page, message):
    begin(page, message)
    page.wait_for_selector("#send:enabled")


def requests_of(page):
    bodies = []
    page.on("request", lambda request: COMPLETIONS.search(request.url) and bodies.append(request.post_data_json))
    return bodies


def is_in_view(page, selector):
    """Whether the element is on the screen, with nothing over it."""
    script = """element => {
        const box = element.getClientRects()[0];
        return element.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }"""
    return page.eval_on_selector(selector, script)


def test_a_reply_its_sources_and_its_rounds(fable, page):
    page.goto(fable.url)
    page.select_option("#depth", "3")
    page.fill("#temperature", "0")
    sent = requests_of(page)
    send(page, STORY[0]["content"])
    expected = fable.engine.chat(STORY, max_tokens=256)
    assert page.inner_text("#verdict") == f"The same {len(expected.tokens)} tokens both ways."
    assert sent[0]["messages"] == STORY
    assert expected.text == page.text_content("#fast .reply") == page.text_content("#plain .reply")  # no end token
    passes = page.locator("#fast .round").count() - 1
    assert page.inner_text("#fast .per-pass") == f"{(len(expected.tokens) - 1) / passes:.2f}"
    assert page.inner_text("#plain .per-pass") == "1.00"
    assert page.locator("#plain .token:not([data-source=trunk])").count() == 0

    def colour(source):
        return page.eval_on_selector(f"#fast .token[data-source={source}]", "e => getComputedStyle(e).backgroundColor")

    assert colour("mtp") != colour("trunk")
    cards = []
    for number in range(1, passes + 1):
        tokens = page.locator("#fast .round").nth(number).locator(".token")
        tokens.first.dispatch_event("click") if number > 1 else tokens.first.hover()
        assert page.text_content("#title") == f"Round {number}"
        assert page.locator(".guess:not(.rejected)").count() == tokens.count()
        cards += page.locator(".guess").all_text_contents()
    assert all(any(words in card for card in cards) for words in (": rejected", "never reached", "end of reply"))
    page.press("#fast .reply", "ArrowLeft")
    assert page.text_content("#title") == f"Round {passes - 1}"


def test_fable_speculates_by_default_and_the_speed_is_explained(page):
    with running(dotspec.load("fable", threads=1), name="fable") as live:
        page.goto(live.url)
        page.wait_for_selector("#model:not(:empty)")
        assert page.locator("#drafter option:disabled").all_text_contents() == ["draft model"]
        sent = requests_of(page)
        page.dblclick("#send", delay=20)
        page.wait_for_selector("#verdict:not(:empty)")
        assert [body["draft_tokens"] for body in sent] == [3, 0]  # the second click neither sent nor stopped
        assert page.inner_text("#verdict").startswith("The same") and float(page.inner_text("#fast .per-pass")) > 2
        assert page.inner_text("#reason").startswith("Speculation ")


def test_a_follow_up_has_the_conversation(speaking, page):
    speaking("Good day to you, my friend")
    sent = requests_of(page)
    send(page, "Hi")
    send(page, "And then?")
    page.click("#again")
    page.wait_for_selector("#send:enabled")
    history = [*user("Hi"), {"role": "assistant", "content": "Good day to you, my friend"}, *user("And then?")]
    assert [body["messages"] for body in sent[2:]] == [history] * 4
    assert page.locator(".message").all_text_contents() == [message["content"] for message in history]
    page.click("#reset")
    send(page, "Anew")
    assert sent[-1]["messages"] == user("Anew")


def test_a_reply_that_is_stopped_or_too_long_is_marked(speaking, stalling, page):
    speaking(LONG)
    begin(page, "Hi")
    page.wait_for_selector("#fast .token")
    page.click("#stop")
    page.wait_for_selector("#send:enabled")
    assert "you stopped" in page.inner_text("#fast .ending") and "Cut off" in page.inner_text("#verdict")
    assert page.text_content("#error") == ""
    stalling.set()
    page.fill("#most", "4")
    send(page, "More")
    assert "you stopped" in page.inner_text("#history .ending")
    assert all("limit" in page.inner_text(f"#{panel} .ending") for panel in ("fast", "plain"))


def test_a_server_that_goes_away_during_a_reply_and_before_one(speaking, stalling, page):
    live = speaking(LONG)
    begin(page, "Hi")
    page.wait_for_selector("#fast .token")
    live.cut_off()
    page.wait_for_selector("#send:enabled")
    assert UNREACHABLE in page.inner_text("#error") and "Cut off" in page.inner_text("#fast .ending")
    assert "differ" not in page.inner_text("#verdict")
    send(page, "Are you there?")
    assert UNREACHABLE in page.inner_text("#error") and page.input_value("#message") == "Are you there?"
    stalling.set()


def test_a_proxy_before_a_server_that_has_gone(speaking, page):
    speaking(LONG)

    def end_the_plain_reply_early(route):
        response = route.fetch()
        is_plain = route.request.post_data_json["draft_tokens"] == 0
        route.fulfill(response=response, body=response.text()[: 2000 if is_plain else None])

    page.route(COMPLETIONS, end_the_plain_reply_early)
    send(page, "Hi")
    assert UNREACHABLE in page.inner_text("#error") and "Cut off" in page.inner_text("#plain .ending")
    assert page.inner_text("#verdict").startswith("Cut off after the same") and not page.text_content("#fast .ending")
    page.route(COMPLETIONS, lambda route: route.fulfill(status=502, content_type="text/html", body="<h1>Bad Gateway"))
    send(page, "Hi")
    assert UNREACHABLE in page.inner_text("#error")


def test_arabic_runs_right_to_left_and_cards_show_characters(speaking, page):
    text = "مرحبا بالعالم الجميل 你好世界很大很美丽"
    speaking(text)
    send(page, "مرحبا")
    assert page.text_content("#fast .reply") == text
    for selector in "#question", "#fast .reply":
        assert page.eval_on_selector(selector, "e => getComputedStyle(e).direction") == "rtl"
    labels = []
    for _ in range(page.locator("#plain .round").count() - 1):
        page.press("#plain .reply", "ArrowLeft")  # which is forwards
        labels.append(json.loads(page.text_content(".guess bdi")))
    assert all(label in text for label in labels) and set("".join(labels)) == set(text)


def test_on_a_phone_the_chosen_token_the_verdict_and_the_legend_stay_in_view(speaking, page):
    page.set_viewport_size(PHONE)
    speaking(LONG)
    send(page, "Hi")
    page.locator("#fast .round").nth(36).tap()
    for key in [None, *["ArrowLeft"] * 20, *["ArrowRight"] * 14]:
        if key:
            page.keyboard.press(key)
        assert is_in_view(page, ".round.chosen")
    assert page.text_content("#title") == "Round 30"
    assert all(is_in_view(page, selector) for selector in ("#verdict", "#legend span", ".guess", "#send"))


def test_a_key_a_phone_and_markup_in_the_reply(speaking, page):
    text = '<img src=x onerror="document.title=1"><b>Zoë</b> &amp; ' + "".join(map(str, range(60)))
    page.set_viewport_size(PHONE)
    speaking(text, api_key="sécret")
    send(page, "Hi")
    assert "needs an API key" in page.inner_text("#error")
    page.fill("#key", "secret")
    send(page, "Hi")
    assert page.inner_text("#error") == "That API key is wrong."
    page.fill("#key", "sécret")
    send(page, text)
    assert page.text_content("#fast .reply").startswith(text) and page.inner_text("#error") == ""
    page.locator("#fast .token").nth(1).click()
    send(page, "Hi")
    assert page.locator("img, .reply b, .message b").count() == 0 and page.title() == "dotspec"
    assert page.evaluate("document.documentElement.scrollWidth") == 360 == page.evaluate("scroller.scrollWidth")


def test_errors_are_in_plain_words(speaking, page):
    live = speaking("Good day to you, my friend")
    send(page, "1" * 3000)
    assert page.inner_text("#error").startswith("This is more text than the model can take.")
    page.goto(f"http://box.test:{live.port}")
    send(page, "Hi")
    assert f"--allow-origin http://box.test:{live.port}" in page.inner_text("#error")
