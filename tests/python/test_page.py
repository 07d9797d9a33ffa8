"""The page at `/` in headless Chromium. SEGNO_URL is a server of a vision model, with a key and a slot folder."""

import json
import os
import random
import re
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

URL, KEY = os.environ["SEGNO_URL"], os.environ["SEGNO_KEY"]
TESTS = Path(__file__).parent.parent
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
PHONE = {"width": 360, "height": 700}
expect.set_options(timeout=60_000)

# Replies come from the test, a piece for each call of `give`, until it calls `end` or `fail`.
SLOW_MODEL = """() => {
  const real = window.fetch;
  window.fetch = async (path, request) => {
    if (path !== "v1/chat/completions") return real(path, request);
    const start = (stream) => {
      const send = (data) => stream.enqueue(new TextEncoder().encode(`data: ${data}\\n\\n`));
      window.give = (content) => send(JSON.stringify({ choices: [{ delta: { content } }] }));
      window.end = () => [JSON.stringify({ choices: [{ finish_reason: "stop" }] }), "[DONE]"].forEach(send);
      window.fail = request.signal.onabort = () => stream.error(new TypeError("network error"));
    };
    return new Response(new ReadableStream({ start }));
  };
}"""

# The texts in the database. A read waits for every write that was asked for before it.
STORED_TEXTS = """() => new Promise((resolve) => {
  indexedDB.open("segno").onsuccess = ({ target: { result: database } }) => {
    database.transaction("messages").objectStore("messages").getAll().onsuccess = ({ target: { result: messages } }) => {
      database.close();
      resolve(messages.map(({ text }) => text));
    };
  };
})"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)


@pytest.fixture
def context(browser):
    context = browser.new_context(viewport={"width": 1200, "height": 800})
    faults, addresses = [], []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("request", lambda request: addresses.append(request.url))
    yield context
    assert not faults and all(page.title() == "segno" for page in context.pages)
    assert all(address.startswith((URL, "data:", "blob:")) for address in addresses)
    context.close()


def new_tab(context):
    page = context.new_page()
    page.add_init_script(f"sessionStorage.setItem('key', '{KEY}')")
    page.goto(URL)
    expect(page.locator("#model")).to_have_text("tiny")
    return page


@pytest.fixture
def page(context):
    return new_tab(context)


def reload(page):
    """A browser drops the writes that are under way, which a test can outrun and a person cannot."""
    page.evaluate(STORED_TEXTS)
    page.reload()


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


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def say(page, text):
    expect(box(page)).to_be_focused()
    page.keyboard.insert_text(text)
    page.keyboard.press("Enter")


def wait_for_reply(page):
    expect(page.locator(".assistant footer").last).to_contain_text("reused")
    expect(button(page, "Stop")).to_be_hidden()


def chat(page, *texts):
    for text in texts:
        say(page, text)
        expect(page.locator(".user .body").last).to_have_text(text)
        wait_for_reply(page)


def begin_slow_reply(page, text):
    page.evaluate(SLOW_MODEL)
    say(page, "go on")
    expect(button(page, "Stop")).to_be_visible()
    page.evaluate("text => give(text)", text)
    expect(page.locator(".assistant .body").last).not_to_be_empty()


def shows(page, *texts):
    expect(page.locator("article .body")).to_have_text(list(texts))


def contents(body):
    return [message["content"] for message in body["messages"]]


def answer_dialog(page, text=None, accept=True):
    """Answers the next question, and returns the list that its words go to."""
    asked = []

    def answer(dialog):
        asked.append(dialog.message)
        dialog.accept(text) if accept else dialog.dismiss()

    page.once("dialog", answer)
    return asked


def photo(seed):
    """A PNG of noise, of 2.6 MB."""
    side, noise = 940, random.Random(seed)
    rows = b"".join(b"\0" + noise.randbytes(3 * side) for _ in range(side))
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows, 0), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return {"name": f"{seed}.png", "mimeType": "image/png", "buffer": b"\x89PNG\r\n\x1a\n" + b"".join(framed)}


def test_a_key_is_asked_for_until_it_is_right(context):
    page = context.new_page()
    page.goto(URL)
    for key in ["wrong", KEY]:
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(key + "\n")
        if key != KEY:
            expect(page.get_by_placeholder("refused")).to_be_visible()
    expect(page.locator("#model")).to_have_text("tiny")
    expect(box(page)).to_be_focused()


def test_markdown_is_rendered_and_html_stays_text(page):
    blocks = ["# Title", f"**bold** a_b_c `x*y` {HOSTILE}", "1. one\n   - inner\n2. two", "|a|b|\n|-|-|\n|1|2|"]
    blocks += ["[bad](javascript:alert(1)) ![far](http://example.org/a.png)", "```py\n<b>\n\n# code\n```", HOSTILE]
    blocks += ["***both*** __under__ x**2 + y**2 [wiki](http://example.org/a_(b))"]
    script(page, "<think>hidden</think>" + "\n\n".join(blocks))
    chat(page, HOSTILE)
    body = page.locator(".assistant .body")
    expect(body.locator("strong")).to_have_text(["bold", "both", "under"])
    for selector, text in [("h2", "Title"), ("em > strong", "both"), ("p > code", "x*y"), ("ol ul li", "inner")]:
        expect(body.locator(selector)).to_have_text(text)
    expect(body.locator("td")).to_have_text(["1", "2"])
    expect(body.locator("a")).to_have_text(["far", "wiki"])
    expect(body.get_by_text("wiki")).to_have_attribute("href", "http://example.org/a_(b)")
    assert body.locator("pre code").text_content() == "<b>\n\n# code\n"
    expect(body).to_contain_text("a_b_c x*y " + HOSTILE)
    expect(body).to_contain_text("x**2 + y**2")
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    expect(page.get_by_text("hidden", exact=True)).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.get_by_text("hidden", exact=True)).to_be_visible()


def test_conversations_outlast_the_tab_and_are_renamed_exported_and_deleted(context, page):
    script(page, "Fine.")
    chat(page, "first")
    button(page, "New chat").click()
    shows(page)
    chat(page, "second")
    expect(page.locator("#list .title")).to_have_text(["second", "first"])
    page.close()
    page = new_tab(context)
    button(page, "first").click()
    shows(page, "first", "Fine.")
    row = page.locator("#list li").last
    answer_dialog(page, HOSTILE)
    button(row, "Rename").click()
    expect(page.locator("#list .title")).to_have_text(["second", HOSTILE])
    with page.expect_download() as download:
        button(row, "Export").click()
    answer_dialog(page)
    button(row, "Delete").click()
    expect(page.locator("#list .title")).to_have_text(["second"])
    shows(page)
    page.locator("#import-file").set_input_files(download.value.path())
    shows(page, "first", "Fine.")
    expect(page.locator("#list .title")).to_have_text([HOSTILE, "second"])


def test_two_tabs_on_one_conversation_lose_nothing(context, page):
    script(page, "Fine.")
    chat(page, "first")
    other = new_tab(context)
    button(other, "first").click()
    shows(other, "first", "Fine.")
    script(other, "Good.")
    chat(page, "here")
    chat(other, "there")
    other.reload()
    shows(other, "first", "Fine.", "there", "Good.")
    button(other, "Previous branch").click()
    shows(other, "first", "Fine.", "here", "Fine.")


def test_a_reply_is_shown_though_the_page_closed_before_its_head_was_stored(page):
    script(page, "Fine.")
    chat(page, "first")
    point_at_question = """async () => {
      const store = await import("./ui/store.js");
      const [head] = await store.listHeads();
      const [question] = await store.readMessages(head.id);
      await store.writeHead(head, { current: question.id });
    }"""
    page.evaluate(point_at_question)
    page.reload()
    shows(page, "first", "Fine.")


def test_a_file_of_version_1_is_imported_and_exported_whole(page):
    file = TESTS / "formats/conversation-v1.json"
    for old, new, words in [('"version": 1', '"version": 2', "newer"), ('"parent": 2', '"parent": 3', "damaged")]:
        bad = file.read_text().replace(old, new).encode()
        page.locator("#import-file").set_input_files({"name": "a.json", "mimeType": "", "buffer": bad})
        expect(page.locator("#import-fault")).to_contain_text(words)
    page.locator("#import-file").set_input_files(file)
    shows(page, "Name a colour.", "Blue.", "Another, café style?", "Moch")
    with page.expect_download() as download:
        button(page, "Export").click()
    assert json.loads(download.value.path().read_text()) == json.loads(file.read_text())


def test_what_the_first_release_stored_is_migrated_once(page):
    page.evaluate("text => sessionStorage.setItem('chat', text)", (TESTS / "formats/page-v0.json").read_text())
    for _ in range(2):
        reload(page)
        shows(page, "Name a colour.", "Red.", "Another?", "")
    expect(page.locator("#list .title")).to_have_text(["Name a colour."])


def test_a_database_of_version_1_opens(context):
    fill = """({ conversations, messages, drafts }) => new Promise((resolve) => {
      const request = indexedDB.open("segno", 1);
      request.onsuccess = () => resolve(request.result.close());
      request.onupgradeneeded = () => {
        const store = (name, keyPath) => request.result.createObjectStore(name, { keyPath });
        conversations.forEach(function (head) { this.put(head) }, store("conversations", "id"));
        messages.forEach(function (message) { this.put(message) }, store("messages", ["conversation", "id"]));
        drafts.forEach(function ([key, value]) { this.put(value, key) }, store("drafts"));
      };
    })"""
    blank = context.new_page()
    blank.goto(f"{URL}/health")
    blank.evaluate(fill, json.loads((TESTS / "formats/page-v1.json").read_text()))
    blank.close()
    page = new_tab(context)
    button(page, "Colours").click()
    shows(page, "Name a colour.", "Bl")
    expect(box(page)).to_have_value("And anoth")
    button(page, "Previous branch").click()
    shows(page, "Name a colour.", "Red.")


def test_settings_and_the_chosen_model_reach_the_request(page):
    bodies = script(page, "Fine.")
    expect(page.get_by_label("Model", exact=True)).to_be_hidden()
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "other"}, {"id": "tiny"}]}))
    page.get_by_label("Model", exact=True).select_option("tiny")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").fill("0")
    page.keyboard.press("Enter")
    reload(page)
    chat(page, "first")
    assert contents(bodies[0]) == ["Be brief.", "first"] and bodies[0]["messages"][0]["role"] == "system"
    assert (bodies[0]["model"], bodies[0]["temperature"]) == ("tiny", 0) and "top_p" not in bodies[0]


def test_large_photos_outlast_a_reload(page):
    bodies = script(page, "Noise.")
    page.locator("#file").set_input_files([photo(1), photo(2)])
    expect(page.get_by_alt_text("Remove this image")).to_have_count(2)
    chat(page, "look")
    assert [part["type"] for part in contents(bodies[0])[0]] == ["image_url", "image_url", "text"]
    reload(page)
    shows(page, "look", "Noise.")
    for index in range(2):
        expect(page.get_by_alt_text("An attached image").nth(index)).to_have_js_property("naturalWidth", 940)


def test_editing_and_regenerating_keep_the_other_branch_even_with_the_server_down(context, page):
    bodies = script(page, "Fine.")
    chat(page, "first", "second")
    button(page, "Regenerate").last.press("Enter")
    wait_for_reply(page)
    assert bodies[2] == bodies[1] and contents(bodies[1]) == ["first", "Fine.", "second"]
    reused, _, total = page.locator(".assistant footer").last.text_content().split("· ")[1].split()[:3]
    assert int(reused) == int(total) - 1
    button(page, "Edit").first.press("Enter")
    page.get_by_label("Edited message").fill("other")
    page.keyboard.press("Enter")
    wait_for_reply(page)
    reload(page)
    shows(page, "other", "Fine.")
    button(page, "Previous branch").click()
    shows(page, "first", "Fine.", "second", "Fine.")
    page.route("**/*", lambda route: route.abort())
    button(page, "Regenerate").first.click()
    expect(page.locator(".assistant .fault")).to_contain_text("The server does not answer")
    button(page.locator(".assistant"), "Previous branch").click()
    shows(page, "first", "Fine.", "second", "Fine.")


def test_a_reload_keeps_half_a_reply_and_the_draft(page):
    begin_slow_reply(page, "Half a")
    page.locator("#file").set_input_files(TESTS / "models/image-a.png")
    expect(page.get_by_alt_text("Remove this image")).to_be_visible()
    page.keyboard.type("a draft")
    for _ in range(600):
        if "Half a" in page.evaluate(STORED_TEXTS):
            break
        page.wait_for_timeout(100)
    reload(page)
    shows(page, "go on", "Half a")
    expect(page.locator(".ending")).to_contain_text("interrupted")
    expect(box(page)).to_have_value("a draft")
    expect(page.get_by_alt_text("Remove this image")).to_be_visible()
    bodies = script(page, " reply.")
    button(page, "Continue").click()
    shows(page, "go on", "Half a reply.")
    assert contents(bodies[0]) == ["go on", "Half a"]
    expect(page.locator(".ending")).to_be_hidden()


def test_a_reply_that_never_began_is_not_sent_as_a_turn(page):
    page.evaluate(SLOW_MODEL)
    say(page, "first")
    expect(page.locator("#list .title")).to_have_text("first")
    reload(page)
    bodies = script(page, "Fine.")
    chat(page, "second")
    assert contents(bodies[0]) == ["first", "second"]


def test_a_reply_goes_on_while_another_conversation_is_open(page):
    begin_slow_reply(page, "One")
    button(page, "New chat").click()
    expect(button(page, "Stop")).to_be_hidden()
    page.evaluate("give(' two')")
    button(page, "go on").click()
    page.evaluate("give(' three'), end()")
    shows(page, "go on", "One two three")


def test_a_bad_file_and_a_long_message_are_refused_and_spoil_nothing(page):
    bodies = script(page, "Fine.")
    page.locator("#file").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"no image"})
    expect(page.locator("#refusal")).to_contain_text(re.compile("a.png was not attached: .*not a whole PNG"))
    chat(page, "first")
    long = "word " * 9000
    say(page, long)
    expect(page.locator("#refusal")).to_contain_text("The message was not sent. The conversation would take")
    expect(box(page)).to_have_value(long)
    box(page).clear()
    chat(page, "second")
    assert contents(bodies[-1]) == ["first", "Fine.", "second"]
    answer_dialog(page)
    button(page.locator(".user").last, "Delete").click()
    reload(page)
    shows(page, "first", "Fine.")


@pytest.mark.parametrize("is_plain_http", [False, True])
def test_copy_works_in_mid_reply_and_a_table_scrolls(page, is_plain_http):
    page.set_viewport_size(PHONE)
    if is_plain_http:
        page.evaluate("delete Navigator.prototype.clipboard")
    code = f"print({is_plain_http}, {'a' * 120})"
    table = "|" + "Population|" * 6 + "\n|" + "-|" * 6 + "\n|" + "1991|" * 6
    begin_slow_reply(page, f"{table}\n\n```\n{code}\n")
    copy = page.locator(".code button")
    copy.hover()
    page.mouse.down()
    page.evaluate("give('more')")
    expect(page.locator("pre")).to_contain_text("more")
    page.mouse.up()
    expect(copy).to_have_text("Copied")
    box(page).press("ControlOrMeta+v")
    expect(box(page)).to_have_value(f"{code}\nmore")
    place = copy.bounding_box()
    assert place["y"] + place["height"] <= page.locator("pre").bounding_box()["y"]
    assert page.locator(".wide").evaluate("node => node.scrollWidth > node.clientWidth")
    assert all(row.bounding_box()["height"] < 40 for row in page.locator(".wide tr").all())
    assert page.evaluate("Math.max(document.documentElement.scrollWidth, messages.scrollWidth) <= innerWidth")


def test_a_reply_says_how_it_ended_and_escape_frees_its_slot(page):
    steer(page, ignore_eos=True, max_tokens=3)
    chat(page, "a little")
    expect(page.locator(".ending")).to_contain_text("reached its limit")
    steer(page, grammar='root ::= "on " root')
    say(page, "go on")
    expect(page.locator("#slots")).to_contain_text("busy")
    page.keyboard.press("Escape")
    expect(page.locator(".ending").last).to_have_text("You stopped this reply.")
    expect(page.locator("#slots")).not_to_contain_text("busy")


def test_a_server_that_goes_away_is_named_and_its_cache_is_not_shown(page):
    begin_slow_reply(page, "Half a")
    expect(page.locator("#slots")).to_be_visible()
    page.route("**/*", lambda route: route.abort())
    page.evaluate("fail()")
    expect(page.locator(".assistant .fault")).to_contain_text("connection to the server was lost")
    expect(page.locator("#notice")).to_contain_text("The server does not answer")
    expect(page.locator("#slots")).to_be_hidden()
    shows(page, "go on", "Half a")
    page.unroute("**/*")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator("#slots")).to_be_visible()


def test_a_double_click_sends_escape_closes_only_an_edit_and_tab_reaches_send(page):
    page.evaluate(SLOW_MODEL)
    box(page).fill("first")
    button(page, "Send").dblclick()
    button(page, "Edit").click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("Edited message")).to_be_hidden()
    page.evaluate("give('Whole.'), end()")
    shows(page, "first", "Whole.")
    expect(button(page, "Stop")).to_be_hidden()
    expect(page.locator(".ending")).to_be_hidden()
    box(page).fill("second")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    shows(page, "first", "Whole.", "second", "")


def test_the_tree_shows_where_each_branch_of_the_conversation_is(page):
    script(page, "Fine.")
    chat(page, "a start that no other test has", "short")
    button(page, "Edit").last.click()
    page.get_by_label("Edited message").fill("a much longer ending " * 5)
    page.keyboard.press("Enter")
    wait_for_reply(page)
    # The marks join up from token 0 to the number in the caption, each on the row of a branch that has those tokens.
    ends = """() => {
      const span = (rect) => rect.textContent.replaceAll(",", "").match(/\\d+/g).map(Number);
      const middle = (rect) => rect.y.baseVal.value + rect.height.baseVal.value / 2;
      const bars = [...tree.querySelectorAll("rect.device")];
      let at = 0;
      for (const mark of [...tree.querySelectorAll(".own")].reverse()) {
        const [start, end] = span(mark);
        if (start !== at || !bars.some((bar) => middle(bar) === middle(mark) && span(bar)[1] >= end)) return null;
        at = end;
      }
      return place.textContent.includes(`has ${at} of`) && at;
    }"""
    prompt = int(page.locator(".assistant footer").last.text_content().split("· ")[1].split()[2])
    page.wait_for_function(f"() => ({ends})() >= {prompt}")
    button(page, "Previous branch").click()
    page.wait_for_function(f"() => ({ends})() > 20 && ({ends})() < {prompt}")


def test_cache_view_on_a_phone_lists_files_asks_before_replacing_one_and_shows_no_text(page):
    page.set_viewport_size(PHONE)
    steer(page, max_tokens=3, id_slot=1)
    chat(page, "a private matter")
    page.get_by_role("link", name="Cache").press("Enter")
    expect(page.locator("#tree rect.device").first).to_be_attached()
    row = page.locator("#slots tr").nth(1)
    for action in ["Save", "Erase"]:
        button(row, action).press("Enter")
        expect(page.get_by_role("status")).to_contain_text(f"Slot 1: {action.lower()}d")
    expect(page.get_by_label("Saved files")).to_contain_text("slot.bin")
    asked = answer_dialog(page, accept=False)
    button(row, "Save").click()
    expect(page.get_by_role("status")).to_contain_text("left as it is")
    assert "slot 1, which is empty" in asked[0]
    button(row, "Restore").click()
    expect(page.get_by_role("status")).to_contain_text(re.compile("Slot 1: restored [1-9]"))
    assert "private" not in page.request.get(f"{URL}/cache", headers={"Authorization": f"Bearer {KEY}"}).text()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth && cache.scrollWidth <= innerWidth")
    paper = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(paper)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(paper) != light
