"""The page's Chat tab, in a browser, against a real server."""

import base64
import io
import json
import random
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt
from PIL import ExifTags, Image
from playwright.sync_api import expect

import simdrt
from simdrt.chat.pictures import MAX_PICTURES
from simdrt.server.page import FOLDER, MEDIA_TYPES, PATHS
from simdrt.server.wire import MAX_BODY_WITH_PICTURES
from tests.chat.scripted import PLAIN, with_template
from tests.pictures.builders import noise, save_seeing, saved
from tests.server.browser import PHONE, address_of, browser, page, page_in_new_profile, visit  # noqa: F401
from tests.server.helpers import serving, wait_until

# ruff: noqa: F811 (fixtures)

CHAT = "**/v1/chat/completions"
LONG = "word " * 1000


@pytest.fixture(scope="module")
def model(talker):
    return with_template(
        talker, PLAIN + "{% if enable_thinking is false %}<think></think>{% endif %}"
    )


@pytest.fixture(scope="module")
def shared(model):
    with serving(model) as served:
        served.chat(max_tokens=1)
        yield served


@pytest.fixture
def served(shared):
    yield shared
    shared.valve.open()


@pytest.fixture
def say(script, model):
    """Sets what the model answers."""
    script.set(model, "Yes.")
    return lambda text: script.set(model, text)


@pytest.fixture
def chat(page, served, say):
    return visit(page, served)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def send(page, text):
    page.locator("#draft").fill(text)
    page.locator("#draft").press("Enter")


def finish(page):
    expect(page.locator("#send")).to_have_text("Send")
    return page.locator("#messages .answer").last


def ask(page, text="Hi"):
    """The body of the request, once it has been answered."""
    with page.expect_request(CHAT) as request:
        send(page, text)
    finish(page)
    return request.value.post_data_json


def begin_long_answer(page, served, say):
    say(LONG)
    served.valve.n_allowed = 12
    send(page, "Go on")
    expect(page).to_have_url(re.compile("#."))
    expect(texts(page).last).to_contain_text("word word")


def texts(page):
    return page.locator("#messages .text")


def titles(page):
    return page.locator("#chat-list a")


def n_sequences(served):
    metrics = served.ask("/metrics", method="GET").text
    return float(re.search(r"^simdrt_sequences (\S+)", metrics, re.MULTILINE)[1])


def exported(page, kind):
    press(page, "Export")
    with page.expect_download() as download:
        press(page, kind)
    return download.value.suggested_filename, Path(download.value.path()).read_text("utf-8")


def test_each_file_is_served_under_the_policy_with_no_key(model):
    assert len(PATHS) == sum(file.suffix in MEDIA_TYPES for file in FOLDER.iterdir())
    with serving(model, api_key="secret") as served:
        for path in PATHS:
            response = served.ask(path, method="GET")
            assert response.status == 200
            assert "default-src 'none'" in response.getheader("content-security-policy")
            assert response.getheader("x-dns-prefetch-control") == "off"
        assert served.ask("/static/../page.py", method="GET").status == 401
        assert served.ask("/", method="GET", headers={"Host": "other.test"}).status == 403


def test_a_chat_and_its_settings_survive_a_reload(chat, say):
    say("<think>Let me see.</think>It is **blue**.")
    press(chat, "Settings")
    chat.get_by_label("System message").fill("Be brief.")
    chat.get_by_label("Temperature").fill("0")
    chat.get_by_label("Top k").fill("-2")
    send(chat, "The sky?")
    expect(chat.get_by_label("Top k")).to_be_focused()  # and nothing was sent
    chat.get_by_label("Top k").fill("5")
    first = ask(chat, "The sky?")
    assert (first["temperature"], first["top_k"]) == (0, 5) and "top_p" not in first

    chat.reload()
    expect(texts(chat)).to_have_text(["The sky?", "It is blue."])
    expect(chat.locator(".facts")).to_contain_text(re.compile(r"\d tokens/s.*\d tokens.*tiny"))
    expect(chat.get_by_text("Let me see.")).to_be_hidden()
    chat.locator("summary").click()
    expect(chat.get_by_text("Let me see.")).to_be_visible()
    second = ask(chat, "Why?")
    said = [message["content"] for message in second["messages"]]
    assert said == ["Be brief.", "The sky?", "It is **blue**.", "Why?"]
    assert second | {"messages": []} == first | {"messages": []}


def test_stop_frees_the_sequence_and_keeps_the_text(chat, served, say):
    begin_long_answer(chat, served, say)
    assert n_sequences(served) == 1
    press(chat, "Stop")
    wait_until(lambda: not n_sequences(served))
    finish(chat)
    chat.reload()
    expect(texts(chat).last).to_contain_text("word word")
    expect(chat.locator(".facts")).to_contain_text("Stopped")


def test_a_reload_in_the_middle_of_an_answer_keeps_what_was_saved(chat, served, say):
    begin_long_answer(chat, served, say)
    other = chat.context.new_page()
    other.goto(chat.url)
    expect(other.locator(".answer")).to_contain_text(re.compile("word word.*Unfinished"))
    chat.reload()
    expect(texts(chat).last).to_contain_text("word word")
    wait_until(lambda: not n_sequences(served))


def test_an_answer_goes_on_behind_another_chat_until_its_own_is_deleted(chat, served, say):
    begin_long_answer(chat, served, say)
    press(chat, "New chat")
    expect(texts(chat)).to_have_count(0)
    served.valve.n_allowed = 10
    titles(chat).click()
    expect(texts(chat).last).to_contain_text("word word word word")
    press(chat, "Delete")
    press(chat.get_by_role("dialog"), "Delete")
    wait_until(lambda: not n_sequences(served))
    served.valve.open()
    say("Yes.")
    expect(texts(chat)).to_have_count(0)
    ask(chat, "Another")
    chat.reload()
    expect(titles(chat)).to_have_text(["Another"])


def test_retry_and_edit_keep_the_earlier_versions(chat, say):
    ask(chat, "One")
    ask(chat, "Two")
    say("No.")
    press(chat.locator(".answer").first, "Retry")
    expect(texts(chat)).to_have_text(["One", "No."])
    finish(chat)
    press(chat, "Edit")
    chat.get_by_label("Edited message").fill("Three")
    with chat.expect_request(CHAT) as request:
        chat.keyboard.press("Enter")
    assert request.value.post_data_json["messages"] == [{"role": "user", "content": "Three"}]
    finish(chat)
    chat.reload()
    press(chat, "Previous version")
    expect(texts(chat)).to_have_text(["One", "No."])
    press(chat.locator(".answer"), "Previous version")
    expect(texts(chat)).to_have_text(["One", "Yes.", "Two", "Yes."])


def test_export_and_copy(chat, served, say):
    say(answer := "Run:\n```sh\necho '<b>' \\\n\tdone\n```")
    ask(chat, "How/why?")
    name, text = exported(chat, "Markdown")
    assert name == "How-why.md" and text.endswith(f"How/why?\n\n## owner/tiny\n\n{answer}\n")
    request = json.loads(exported(chat, "JSON")[1])
    assert request["messages"][-1] == {"role": "assistant", "content": answer}
    assert served.ask("/v1/chat/completions", request).status == 200
    chat.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(chat.locator(".code"), "Copy")
    expect(chat.locator(".code button")).to_have_text("Copied")
    assert chat.evaluate("navigator.clipboard.readText()") == "echo '<b>' \\\n\tdone"


def test_two_tabs_lose_nothing_of_each_other(chat, served, say):
    other = visit(chat.context.new_page(), served)
    ask(chat, "Mine")
    ask(other, "Theirs")
    expect(titles(chat)).to_have_text(["Theirs", "Mine"])
    titles(other).last.click()
    ask(chat, "More")
    expect(texts(other)).to_have_text(["Mine", "Yes.", "More", "Yes."])

    press(other.locator(".question").last, "Edit")  # from here on, it does not follow
    other.get_by_label("Edited message").fill("Less")
    ask(chat, "Most")
    other.get_by_label("Edited message").press("Enter")
    expect(titles(chat)).to_have_text(["Mine (copy)", "Mine", "Theirs"])
    finish(other)
    for tab, questions in (chat, ["Mine", "More", "Most"]), (other, ["Mine", "Less"]):
        tab.reload()
        expect(tab.locator(".question .text")).to_have_text(questions)


def test_full_storage_gives_a_message_and_keeps_the_chat_in_the_tab(
    page_in_new_profile, served, say
):
    page = page_in_new_profile  # whose quota no other test shares
    quota = {"origin": address_of(served).rstrip("/"), "quotaSize": 150_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    visit(page, served)
    ask(page, "Small")
    expect(page.locator("#storage-notice")).to_be_empty()
    press(page, "New chat")
    ask(page, large := "Large " + random.Random(0).randbytes(120_000).hex(" ", 20))
    expect(page.locator("#storage-notice")).to_contain_text("storage is full")
    titles(page).last.click()
    expect(texts(page)).to_have_text(["Small", "Yes."])
    titles(page).first.click()
    expect(texts(page).first).to_contain_text("Large")
    assert large in exported(page, "Markdown")[1]
    press(page, "Delete")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.locator("#storage-notice")).to_be_empty()


def test_a_browser_that_forbids_storage_can_still_chat(page, served, say):
    page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    ask(visit(page, served))
    expect(texts(page)).to_have_text(["Hi", "Yes."])
    expect(page.locator("#storage-notice")).to_contain_text("does not let")


def test_an_answer_neither_runs_nor_fetches(chat, served, say):
    bait = address_of(served) + "bait"
    inert = [
        "<script>window.ran = 1</script>",
        "<img src=/bait onerror='window.ran = 1'> <svg onload='window.ran = 1'>",
        "<iframe src=/bait></iframe> <link rel=prefetch href=/bait> <style>*{color:red}</style>",
        "[a](javascript:window.ran=1) [b](JaVaScRiPt:window.ran=1) [c](data:text/html,x)",
        f"[d](/bait) [e]({bait.removeprefix('http:')}) ![picture]({bait}.png)",
        "![inline](data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkwBADs=)",
    ]
    link, fence = f'[link]({bait}"onclick="window.ran=1)', '```"><img/src=/bait>\n<b>\n```'
    say(f"<think>{inert[1]}\n</think>\n" + "\n\n".join([*inert, link, fence]))
    requests = []
    chat.context.on("request", lambda request: requests.append(request.url))
    ask(chat, inert[1])
    chat.locator("summary").click()
    expect(chat.locator(".markdown p")).to_have_text([inert[1], *inert, "link"])
    expect(titles(chat)).to_have_text([inert[1]])
    tags = chat.locator(".text *, .thought *").evaluate_all("all => all.map(e => e.localName)")
    assert set(tags) == {"p", "a", "div", "header", "span", "button", "pre", "code"}
    anchor = chat.locator(".markdown a")
    anchor.hover()
    assert anchor.evaluate("a => a.getAttributeNames()") == ["href", "title", "target", "rel"]
    assert chat.evaluate("window.ran") is None
    paths = {url.removeprefix(address_of(served)) for url in requests}
    assert paths - {"static/icon.svg", "v1/models"} == {"v1/chat/completions"}


def test_a_server_that_goes_down_gives_a_message(page, model, say):
    with serving(model) as served:
        ask(visit(page, served))
        begin_long_answer(page, served, say)
    expect(finish(page).locator(".notice")).to_be_visible()
    expect(texts(page).last).to_contain_text("word word")
    ask(page, "Hello?")
    expect(finish(page)).to_contain_text("The server does not answer")


def test_a_question_that_got_no_answer_joins_the_next(chat):
    chat.route(CHAT, lambda route: route.abort())
    ask(chat, "One")
    with chat.expect_request(CHAT):
        press(chat, "Retry")
    expect(finish(chat).locator(".versions")).to_be_hidden()
    chat.unroute(CHAT)
    assert ask(chat, "Two")["messages"] == [{"role": "user", "content": "One\n\nTwo"}]


def test_a_full_context(page, tiny, say):
    length = tiny.config.context_length  # in characters too, for this vocabulary
    with serving(with_template(tiny, PLAIN)) as served:
        say(LONG)
        ask(visit(page, served))
        expect(finish(page)).to_contain_text("context is full, so the answer is cut off")
        say("Yes.")
        ask(page, "And?")
        expect(finish(page)).to_contain_text(re.compile(f"context is full: .*{length}"))
        press(finish(page), "Leave out the oldest turns")
        expect(texts(page).last).to_have_text("Yes.")
        expect(finish(page)).to_contain_text("2 old messages left out")

        press(page, "Settings (changed)")
        page.get_by_label("Most tokens").fill("2")
        ask(page)
        expect(finish(page)).to_contain_text("Cut off at the most tokens allowed")
        expect(finish(page).locator(".notice")).to_be_hidden()


def test_a_model_is_chosen_and_loads_on_first_use(page, model, say):
    with serving(model, others={"other": model}) as served:
        visit(page, served).get_by_label("Model", exact=True).select_option("other")
        expect(page.locator("#welcome")).to_contain_text("not loaded yet")
        held = []
        page.route(CHAT, lambda route: held.append(route))
        send(page, "Hi")
        expect(page.locator(".waiting")).to_contain_text("Loading the model")
        assert held[0].request.post_data_json["model"] == "other"
        held[0].continue_()
        expect(finish(page).locator(".facts")).to_contain_text("other")
        page.reload()
        expect(page.locator("#model")).to_have_value("other")
        press(page, "New chat")
        expect(page.locator("#about-model")).to_have_text("other has a context of 8,000 tokens.")


def test_the_key_is_asked_for_once(page, model, say):
    with serving(model, api_key="sesame") as served:
        page.goto(address_of(served))
        for key in "wrong", "sesame":
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(key)
            page.keyboard.press("Enter")
            if key == "wrong":
                expect(page.get_by_text("That key is wrong.")).to_be_visible()
        expect(page.locator("#model")).to_have_value("owner/tiny")
        page.reload()
        ask(page)
        expect(texts(page)).to_have_text(["Hi", "Yes."])


def test_by_keyboard_alone(chat, served, say):
    def keys(*names):
        for name in names:
            chat.keyboard.press(name)

    say(LONG)
    served.valve.n_allowed = 5
    keys("a", "Shift+Enter", "b", "Enter")
    expect(texts(chat).last).to_contain_text("word")
    keys("Escape")
    expect(finish(chat)).to_contain_text("Stopped")
    wait_until(lambda: not n_sequences(served))
    say("Yes.")
    served.valve.open()
    keys("ArrowUp", "c", "Enter")
    expect(texts(chat)).to_have_text(["a\nbc", "Yes."])
    expect(chat.get_by_role("status").first).to_have_text("Yes.")
    expect(chat.locator("#draft")).to_be_focused()
    say("No.")
    keys("Shift+Tab", "Enter")  # Retry
    expect(texts(chat).last).to_have_text("No.")
    expect(chat.locator("#draft")).to_be_focused()


def test_nothing_is_wider_than_a_phone(chat, say):
    chat.set_viewport_size(PHONE)
    say(f"{'w' * 60}\n```\n{'x' * 60}\n```\n{'|column' * 9}\n{'|-' * 9}")
    ask(chat, "q" * 100)
    for panel in "Settings", "Chats":
        press(chat, panel)
        boxes = chat.locator("html, #chat, #scroller, #settings, #chats")
        assert not any(boxes.evaluate_all("all => all.map(e => e.scrollWidth > e.clientWidth)"))
    titles(chat).click()
    expect(chat.locator("#send")).to_be_in_viewport(ratio=1)


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return simdrt.load(save_seeing(tmp_path_factory.mktemp("seer"), "smolvlm"), progress=False)


@pytest.fixture(scope="module")
def with_seer(seer, model):
    with serving(seer, {"blind": model}) as served:
        yield served


@pytest.fixture
def seeing(page, with_seer, seer, script, monkeypatch):
    monkeypatch.setattr("tests.chat.scripted.END", min(seer.end_ids))
    script.set(seer, "Yes.")
    return visit(page, with_seer)


GIVE = """(target, [way, bytes, n]) => {
    const data = new DataTransfer();
    while (n--) data.items.add(new File([new Uint8Array(bytes)], way, { type: "image/png" }));
    const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
    target.dispatchEvent(new (way === "paste" ? ClipboardEvent : DragEvent)(way, options));
}"""


def attach(page, files):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach pictures").press("Enter")
    chooser.value.set_files([{"name": n, "mimeType": "", "buffer": b} for n, b in files.items()])


def urls_in(message):
    return [part["image_url"]["url"] for part in message["content"] if "image_url" in part]


def bytes_in(url):
    return base64.b64decode(url.partition(",")[2])


def test_pictures_are_sent_and_kept(seeing):
    first, second, third = (saved(noise(seed=seed)) for seed in range(3))
    attach(seeing, {"first.png": first, "unwanted.png": third})
    press(seeing, "Remove unwanted.png")
    seeing.locator("#draft").evaluate(GIVE, ["paste", [*second], 1])
    [question] = ask(seeing, "Who?")["messages"]
    assert [*map(bytes_in, urls_in(question))] == [first, second]
    assert question["content"][-1] == {"type": "text", "text": "Who?"}
    expect(texts(seeing)).to_have_text(["Who?", "Yes."])
    expect(seeing.locator(".tray img")).to_have_count(0)

    seeing.reload()
    expect(seeing.get_by_alt_text("first.png")).to_have_js_property("naturalWidth", 90)
    expect(seeing.locator("#model")).to_have_value("owner/tiny")
    with seeing.expect_request(CHAT) as request:
        press(seeing, "Retry")
    assert request.value.post_data_json["messages"] == [question]
    finish(seeing)
    assert json.loads(exported(seeing, "JSON")[1])["messages"][0] == question
    assert re.findall(r"!\[.*]\((.*)\)", exported(seeing, "Markdown")[1]) == urls_in(question)

    press(seeing, "Edit")
    press(seeing, "Remove first.png")
    (box := seeing.get_by_label("Edited message")).evaluate(GIVE, ["drop", [*third], 1])
    box.fill("")
    with seeing.expect_request(CHAT) as request:
        box.press("Enter")
    [edited] = request.value.post_data_json["messages"]
    assert [*map(bytes_in, urls_in(edited))] == [second, third] and len(edited["content"]) == 2
    expect(finish(seeing)).to_contain_text("Yes.")
    press(seeing, "Previous version")
    expect(seeing.get_by_alt_text("first.png")).to_be_visible()


def test_a_large_photo_is_sent_smaller_and_upright(seeing):
    photo, exif = Image.new("RGB", (3000, 600), "blue"), Image.Exif()
    photo.paste("red", (0, 0, 1500, 600))
    exif[ExifTags.Base.Orientation] = 6  # its left side is the top
    clear = saved(Image.new("RGBA", (3000, 1)))
    seeing.set_viewport_size(PHONE)
    attach(seeing, {"photo.jpg": saved(photo, "JPEG", exif=exif), "clear.png": clear})
    [question] = ask(seeing, "")["messages"]
    upright, white = (Image.open(io.BytesIO(bytes_in(url))) for url in urls_in(question))
    assert (upright.size, white.size) == ((410, 2048), (2048, 1)) and not upright.getexif()
    assert upright.getpixel((400, 9)) == pytest.approx((255, 0, 0), abs=3)
    assert white.getpixel((9, 0)) == (255, 255, 255)
    expect(titles(seeing)).to_have_text(["photo.jpg"])
    assert seeing.locator("#scroller").evaluate("e => e.scrollWidth <= e.clientWidth")


def test_pictures_that_cannot_be_sent_get_a_message(seeing):
    small, bottom, refusal = saved(noise(4, 4)), *map(seeing.locator, ["#bottom", "#refusal"])
    seeing.locator("#model").select_option("blind")
    attach(seeing, {"notes.png": b"Only words", "small.png": small})
    expect(bottom).to_contain_text("notes.png is not a picture")
    send(seeing, "Who?")
    expect(refusal).to_contain_text("blind cannot see pictures")
    seeing.locator("#model").select_option("owner/tiny")
    expect(refusal).to_be_empty()
    seeing.locator("#scroller").evaluate(GIVE, ["drop", [*small], MAX_PICTURES])
    expect(bottom).to_contain_text(f"up to {MAX_PICTURES} pictures")
    expect(seeing.locator(".tray img")).to_have_count(MAX_PICTURES)
    expect(seeing.locator("#draft")).to_have_value("Who?")
    expect(texts(seeing)).to_have_count(0)
    press(seeing, "Remove small.png")

    # A chat that is all but full, whose question was stored with no `pictures`.
    seeing.evaluate(
        """async (nBytes) => {
            const [store, thread] = await Promise.all(
                ["store", "thread"].map((name) => import(`./static/${name}.js`)));
            const chat = thread.newChat({});
            thread.addQuestion(chat, chat.last, { content: "Old" });
            thread.addAnswer(chat, chat.last, "owner/tiny").content = "Yes.";
            chat.messages[1].pictures = [{ url: " ".repeat(nBytes) }];  // an answer's are not drawn
            await store.save(chat);
            location.hash = chat.id;
        }""",
        MAX_BODY_WITH_PICTURES - 1000,
    )
    expect(texts(seeing)).to_have_text(["Old", "Yes."])
    send(seeing, "And?")
    expect(refusal).to_contain_text("too large to send: the limit is 32 MiB")
    expect(seeing.locator("#draft")).to_have_value("And?")


MARKDOWN = [
    "# One\n## *Two* ##\n####### seven\n\n#tag\n\nThree\n===\nFour\n---\n\n* * *",
    "*a* **b** ***c*** _d_ __e__ ~~f~~ *g **h** i* **j *k*** *l**m**n* **o*",
    "2 * 3 * 4, snake_case_name, a*b*c, **bold:** x, ** no **, \\*kept\\*, ~5 or ~6, **[0, 1)**",
    "`a*b*` ``c ` d`` ` e ` `open *f*",
    "- a\n- b\n  - c\n    - d\n- e\nlazy\n\n+ f\n\nafter",
    "3. a\n\n   more\n4. b\n   ```py\n   x = 1\n\n     y\n   ```\n5) c",
    "text\n- a\n-\n- c\n---",
    "> a\nlazy\n> > b\n>\n> - c\n\n> d",
    "````md\n```\n*a*\n```\n````\n~~~\n\tb\n~~~\n\n    indented\n\n    more\n\n```\nopen",
    "text\n| a | b | c |\n|:--|:-:|--:|\n| `x\\|y` | **z** | |\n| 1 | 2 | 3 | 4 |\n\na | b",
    '[a *b*](https://a.test/x_(y) "t") <https://b.test/> [c] [[d](http://d.test/)](e) a[0][1]',
]
OUTLINE = """async (texts) => {
    const { parse } = await import("./static/markdown.js");
    const outline = (node) => typeof node === "string" ? [node] : [
        `<${node.tag} ${node.attributes.href ?? node.attributes.start ?? ""}`,
        ...node.children.flatMap(outline),
        ">",
    ];
    return texts.map((text) => parse(text).flatMap(outline).join(""));
}"""


def outline(tokens):
    """markdown-it's reading, in the form that `OUTLINE` gives."""
    for token in tokens or ():
        detail = token.attrs.get("href", token.attrs.get("start", 1) if token.tag == "ol" else "")
        if token.nesting:
            yield f"<{token.tag} {detail}" if token.nesting > 0 else ">"
        else:
            yield {
                "inline": "".join(outline(token.children)),
                "softbreak": "\n",
                "hr": "<hr >",
                "code_inline": f"<code {token.content}>",
                **dict.fromkeys(["fence", "code_block"], f"<pre <code {token.content.rstrip()}>>"),
            }.get(token.type, token.content)


def test_markdown_is_read_as_markdown_it_reads_it(chat):
    reference = MarkdownIt("js-default")
    expected = ["".join(outline(reference.parse(text))) for text in MARKDOWN]
    assert chat.evaluate(OUTLINE, MARKDOWN) == expected


def test_markdown_as_models_write_it(chat):
    readings = {
        "1. a\n  - b": "<ol 1<li <p a><ul <li <p b>>>>>",
        "- a\n  ```\nb\n  ```\nc": "<ul <li <p a><pre <code b>>>><p c>",
        "def f():\n    pass": "<p def f():\n    pass>",
        "\\(x\\)<br>y": "<p \\(x\\)\ny>",
        "(**http://a.test/b_c_**).": "<p (<strong <a http://a.test/b_chttp://a.test/b_c>_>).>",
    }
    assert chat.evaluate(OUTLINE, [*readings]) == [*readings.values()]


def test_an_answer_looks_the_same_however_it_arrived(chat):
    streamed, whole = chat.evaluate(
        """async (texts) => {
            const { markdownView } = await import("./static/message.js");
            const drawn = (text, start) => {
                const view = markdownView("text");
                for (let end = start; end <= text.length; end++) view.update(text.slice(0, end));
                return view.element.innerHTML;
            };
            return [texts.map((t) => drawn(t, 0)), texts.map((t) => drawn(t, t.length))];
        }""",
        MARKDOWN,
    )
    assert streamed == whole and all(whole)


def test_hostile_markdown_stays_small_and_shallow(chat):
    """At this length, quadratic time would be a hang, and unbounded nesting an overflow."""
    units = [
        *"*_`[]>#|- \t\\",
        *("*a ", "a* ", "*a _b ", "> - ", "[a](", '[a](b "', "![", "``a`", "http://", "http://a("),
        *("- a\n", "> a\nb\n", "a|b\n", "|-", " #", "```\n"),
    ]
    depths = chat.evaluate(
        """async (units) => {
            const { parse } = await import("./static/markdown.js");
            const depth = (nodes = []) =>
                nodes.reduce((most, node) => Math.max(most, 1 + depth(node.children)), 0);
            const many = (unit) => unit.repeat(200_000 / unit.length);
            const texts = [...units.map((unit) => `${many(unit)}x`), many("*a ") + many("a* ")];
            return texts.map((text) => depth(parse(text)));
        }""",
        units,
    )
    assert max(depths) < 100
