"""The page at /, in Chromium."""

import re
import shutil

import pytest

import dotspec
from tests.server.live import STORY, running
from tests.server.scripted import write_scripted

pytestmark = pytest.mark.browser
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        only_here = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield playwright.chromium.launch(executable_path=path, args=[*QUIET, only_here, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    page, troubles = browser.new_page(), []
    page.set_default_timeout(120_000)
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or troubles.append(request.url))
    yield page
    page.close()
    assert not troubles


def send(page, message):
    page.fill("#message", message)
    page.press("#message", "Enter")
    page.wait_for_selector("#verdict:not(:empty), #error:not(:empty)")


def test_a_reply_its_sources_and_its_rounds(fable, page):
    page.goto(fable.url)
    page.select_option("#depth", "3")
    with page.expect_request(re.compile("completions")) as sent:
        send(page, STORY[0]["content"])
    expected = fable.engine.chat(STORY, max_tokens=256)
    assert page.inner_text("#verdict") == f"The same {len(expected.tokens)} tokens both ways."
    assert sent.value.post_data_json["messages"] == STORY
    assert expected.text in page.text_content("#fast .reply") == page.text_content("#plain .reply")
    passes = page.locator("#fast .round").count() - 1
    assert page.inner_text("#fast .per-pass") == f"{(len(expected.tokens) - 1) / passes:.2f}"
    assert page.inner_text("#plain .per-pass") == "1.00"
    assert page.locator("#plain .token:not([data-source=trunk])").count() == 0

    def colour(source):
        return page.eval_on_selector(f"#fast .token[data-source={source}]", "e => getComputedStyle(e).backgroundColor")

    assert colour("mtp") != colour("trunk")
    rejected = 0
    for number in range(1, passes + 1):
        tokens = page.locator("#fast .round").nth(number).locator(".token")
        tokens.first.dispatch_event("click") if number > 1 else tokens.first.hover()
        assert page.text_content("#title") == f"Round {number}"
        assert page.locator(".guess:not(.rejected)").count() == tokens.count()
        rejected += page.locator(".guess.rejected").count()
    assert rejected
    page.press("#fast .reply", "ArrowLeft")
    assert page.text_content("#title") == f"Round {passes - 1}"


def test_a_key_a_phone_and_markup_in_the_reply(tmp_path, page):
    text = '<img src=x onerror="document.title=1"><b>Zoë</b> &amp; ' + "".join(map(str, range(60)))
    path = write_scripted(tmp_path / "model.gguf", {"#": text}, "{{ messages[0].content }}#")
    with running(dotspec.load(path, backend="numpy"), api_key="sécret") as live:
        page.set_viewport_size({"width": 360, "height": 700})
        page.goto(live.url)
        send(page, "Hi")
        assert "API key" in page.inner_text("#error")
        page.fill("#key", "sécret")
        send(page, "Hi")
        assert page.text_content("#fast .reply").startswith(text) and page.inner_text("#error") == ""
        page.locator("#fast .token").nth(1).click()
        assert page.locator("img, .reply b").count() == 0 and page.title() == "dotspec"
        assert page.evaluate("document.documentElement.scrollWidth") == 360
