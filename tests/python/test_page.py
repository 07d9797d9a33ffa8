"""The page at `/` in headless Chromium. SEGNO_URL is a server of a vision model, with a key and a slot folder."""

import json
import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

URL, KEY = os.environ["SEGNO_URL"], os.environ["SEGNO_KEY"]
IMAGE = Path(__file__).parent.parent / "models/image-a.png"
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1200, "height": 800})
    faults, addresses = [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    page.goto(URL)
    for key in ["wrong", KEY]:
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(key + "\n")
        if key != KEY:
            expect(page.get_by_placeholder("refused")).to_be_visible()
    expect(page.locator("#model")).to_have_text("tiny")
    yield page
    assert not faults and page.title() == "segno"
    assert all(address.startswith((URL, "data:")) for address in addresses)
    page.close()


def steer(page, **fields):
    """Adds fields to the page's chat requests, and returns the list that their bodies go to."""
    bodies = []

    def add(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps({**bodies[-1], **fields}))

    page.route("**/chat/completions", add)
    return bodies


def script(page, text):
    return steer(page, grammar=f"root ::= {json.dumps(text)}")


def say(page, text):
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    page.keyboard.type(text + "\n")


def wait_for_reply(page):
    expect(page.locator(".assistant footer").last).to_contain_text("reused")
    expect(page.get_by_role("button", name="Send", exact=True)).to_be_visible()


def test_markdown_is_rendered_and_html_stays_text(page):
    blocks = ["# Title", f"**bold** a_b_c `x*y` {HOSTILE}", "1. one\n   - inner\n2. two", "|a|b|\n|-|-|\n|1|2|"]
    blocks += ["[bad](javascript:alert(1)) ![far](http://example.org/a.png)", "```py\n<b>\n\n# code\n```"]
    script(page, "<think>hidden</think>" + "\n\n".join(blocks))
    say(page, HOSTILE)
    wait_for_reply(page)
    body = page.locator(".assistant .body")
    for selector, text in [("h2", "Title"), ("strong", "bold"), ("p > code", "x*y"), ("ol ul li", "inner")]:
        expect(body.locator(selector)).to_have_text(text)
    expect(body.locator("td")).to_have_text(["1", "2"])
    expect(body.locator("a")).to_have_text(["far"])
    assert body.locator("pre code").text_content() == "<b>\n\n# code"
    expect(body).to_contain_text("a_b_c x*y " + HOSTILE)
    expect(page.locator(".user .body")).to_have_text(HOSTILE)
    expect(page.locator("#messages :is(img, script, b)")).to_have_count(0)
    expect(page.get_by_text("hidden", exact=True)).to_be_hidden()
    page.get_by_text("Reasoning").press("Enter")
    expect(page.get_by_text("hidden", exact=True)).to_be_visible()


def test_edit_regenerate_and_reload(page):
    bodies = script(page, "Fine.")
    for text in ["first", "second"]:
        say(page, text)
        wait_for_reply(page)
    page.get_by_role("button", name="Regenerate").last.press("Enter")
    wait_for_reply(page)
    assert bodies[2] == bodies[1] and [m["content"] for m in bodies[1]["messages"]] == ["first", "Fine.", "second"]
    reused, _, total = page.locator(".assistant footer").last.text_content().split("· ")[1].split()[:3]
    assert int(reused) == int(total) - 1
    page.get_by_role("button", name="Edit").first.press("Enter")
    page.get_by_label("Edited message").fill("other")
    page.keyboard.press("Enter")
    wait_for_reply(page)
    page.reload()
    expect(page.locator("article .body")).to_have_text(["other", "Fine."])


def test_escape_stops_a_reply_and_frees_its_slot(page):
    steer(page, ignore_eos=True)
    say(page, "go on")
    expect(page.locator("#slots")).to_contain_text("busy")
    expect(page.locator(".assistant .body")).not_to_be_empty()
    page.keyboard.press("Escape")
    wait_for_reply(page)
    expect(page.locator("#slots")).not_to_contain_text("busy")


def test_image_is_sent_and_a_refusal_is_shown(page):
    bodies = script(page, "A picture.")
    page.locator("#file").set_input_files(IMAGE)
    expect(page.get_by_alt_text("Remove this image")).to_be_visible()
    say(page, "look")
    wait_for_reply(page)
    assert bodies[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    page.locator("#file").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no image"})
    expect(page.get_by_alt_text("Remove this image")).to_be_visible()
    say(page, "and this")
    expect(page.locator(".fault").last).to_contain_text("not a whole PNG")


def test_cache_view_on_a_phone_shows_sizes_and_no_text(page):
    page.set_viewport_size({"width": 360, "height": 700})
    steer(page, max_tokens=3, id_slot=1)
    say(page, "a private matter")
    wait_for_reply(page)
    page.get_by_role("link", name="Cache").press("Enter")
    expect(page.locator("#tree rect.device").first).to_be_attached()
    expect(page.locator("#requests tr").first).to_contain_text("1")
    row = page.locator("#slots tr").nth(1)
    for action in ["Save", "Erase", "Restore"]:
        row.get_by_role("button", name=action).press("Enter")
        expect(page.get_by_role("status")).to_contain_text(f"Slot 1: {action.lower()}d")
    assert "private" not in page.request.get(f"{URL}/cache", headers={"Authorization": f"Bearer {KEY}"}).text()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth && cache.scrollWidth <= innerWidth")
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
