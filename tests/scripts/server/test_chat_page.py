"""The chat page, in a real browser."""

import json

import pytest

from tests.browser import open_browser, watched_page
from tests.helpers import FIXTURES
from tests.scripts.parrot import GREETING, MARKUP
from tests.scripts.server.local_server import eventually, local_server, thoughtless_parrot
from tests.scripts.server.test_api import prompt_ids

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


def send(page, text):
    expect(page.locator("#send")).to_be_visible()
    page.fill("#input", text)
    page.press("#input", "Enter")


def test_a_chat_with_history_and_settings(browser):
    page, addresses, surprises = watched_page(browser, locale="en-US")
    said = page.locator("article .content")
    with local_server() as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("parrot")
        page.get_by_label("Temperature").fill("0")
        send(page, "你好")
        send(page, "And?")
        expect(said).to_have_text(["你好", GREETING, "And?", "That is all."])
        expect(page.locator("#send")).to_be_visible()

        page.get_by_text("New chat").click()
        send(page, "html")
        expect(said).to_have_text(["html", MARKUP])
        page.get_by_label("Longest reply").fill("3")
        page.get_by_label("System prompt").fill("Be brief.")
        with page.expect_request("**/completions") as request:
            send(page, MARKUP)
        body = request.value.post_data_json
        assert (body["max_tokens"], body["temperature"]) == (3, 0)
        assert [message["content"] for message in body["messages"]] == ["Be brief.", "html", MARKUP, MARKUP]
        expect(page.locator("#send")).to_be_visible()

        page.reload()
        expect(said).to_have_count(4)
        assert page.locator("body img, body b").count() == 0
        expect(page.get_by_label("Longest reply")).to_have_value("3")
        page.locator("#history .remove").first.click()
        expect(page.locator("#history .open")).to_have_text(["你好"])
        page.locator("#history .open").click()
        expect(said.last).to_have_text("That is all.")
        page.get_by_text("中文").click()
        expect(page.locator("#send")).to_have_text("发送")
    assert not surprises
    assert all(address.startswith(server.url) for address in addresses)


def test_streaming_and_stop(browser):
    page, _, surprises = watched_page(browser, locale="zh-CN")
    with local_server() as server:
        page.goto(server.url)
        page.get_by_label("温度").fill("0")
        page.fill("#input", "ni")
        page.dispatch_event("#input", "keydown", {"key": "Enter", "isComposing": True})  # picks a candidate
        expect(page.locator("article")).to_have_count(0)

        server.generator.gated = True
        send(page, "你好")
        server.generator.permits.release(len(server.loaded.tokenizer.encode("你好！")) - 1)
        expect(page.locator(".assistant .content")).to_have_text("你好！")
        page.get_by_text("停止").click()
        expect(page.locator(".assistant .note")).to_have_text("已停止")
        eventually(lambda: not server.engine._unfinished)
        server.generator.gated = False
        expect(page.locator(".assistant .content")).to_have_text("你好！")
    assert not surprises


def test_errors_are_shown_and_the_question_is_kept(browser):
    page, _, surprises = watched_page(browser, locale="en-US")
    error = page.locator("#error")
    with local_server(api_key="secret") as server:
        page.goto(server.url)
        expect(error).to_contain_text("API key")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Temperature").fill("0")
        expect(page.locator("#model")).to_have_text("parrot")
        send(page, "字" * 500)
        expect(error).to_contain_text("longer than the model can read")
        expect(page.locator("#input")).to_have_value("字" * 500)
        send(page, "Echo")
        expect(page.locator(".assistant .note")).to_contain_text("repeating itself")
        page.route("**/completions", lambda route: route.abort())
        send(page, "你好")
        expect(error).to_contain_text("Cannot reach the server")
        expect(page.locator("#input")).to_have_value("你好")
        page.reload()
        expect(page.locator("#input")).to_have_value("你好")
    assert not surprises


@pytest.fixture
def chat(browser, request):
    """A server, and tabs of one browser that hold what the first release stored, or a later one."""
    path = FIXTURES / getattr(request, "param", "v1") / "chat_page.json"
    stored = json.loads(path.read_text(encoding="utf-8"))
    with local_server() as server:
        origin = {"origin": server.url, "localStorage": [{"name": k, "value": v} for k, v in stored.items()]}
        context, surprises = browser.new_context(locale="en-US", storage_state={"origins": [origin]}), []

        def tab():
            page = context.new_page()
            page.on("pageerror", surprises.append)
            page.goto(server.url)
            return page

        server.tab = tab
        yield server
        context.close()
    assert not surprises


def shows(page, *texts):
    expect(page.locator("article .content")).to_have_text(list(texts))


@pytest.mark.parametrize("chat", ["v1", "v2", "v3"], indirect=True)
def test_a_reload_keeps_the_question_and_the_reply_so_far(chat):
    page = chat.tab()
    shows(page, "你好", GREETING)
    page.click("#new")
    chat.generator.gated = True
    send(page, "你好")
    chat.generator.permits.release(len(chat.loaded.tokenizer.encode("你好！")) - 1)
    shows(page, "你好", "你好！")
    page.reload()
    shows(page, "你好", "你好！")
    expect(page.locator(".assistant .note")).to_have_text("The reply broke off")


def test_a_double_click_deletes_one_chat_which_can_come_back(chat):
    page = chat.tab()
    page.click("#new")
    page.fill("#input", "html")
    chat.generator.gated = True
    page.dblclick("#send")  # its second half lands on Stop
    chat.generator.gated = False
    shows(page, "html", MARKUP)
    expect(page.locator("#send")).to_be_visible()
    page.locator("#history .remove").first.dblclick()
    expect(page.locator("#history .open")).to_have_text(["你好"])
    page.click("#undo")
    page.reload()
    shows(page, "html", MARKUP)


def test_undo_keeps_what_another_tab_has_written_since(chat):
    one, other = chat.tab(), chat.tab()
    other.click("#history .remove")
    shows(one)
    send(one, "html")
    shows(one, "html", MARKUP)
    other.click("#undo")
    expect(one.locator("#history .open")).to_have_text(["html", "你好"])  # the newest first


def test_reloading_before_the_first_token_keeps_the_question(chat):
    page = chat.tab()
    page.route("**/completions", lambda route: None)
    send(page, "unanswered")
    expect(page.locator(".note").last).to_contain_text("Waiting")
    page.reload()
    expect(page.locator(".user .content")).to_have_text(["你好", "unanswered"])


def test_stopping_before_the_first_token_loses_nothing(chat):
    page = chat.tab()
    page.route("**/completions", lambda route: None)  # as in a queue
    send(page, "first")
    expect(page.locator(".note").last).to_contain_text("Waiting")
    page.fill("#input", "more")
    page.click("#stop")
    expect(page.locator(".note").last).to_have_text("Stopped")
    expect(page.locator("#input")).to_have_value("more")
    send(page, "second")
    page.click("#new")
    expect(page.locator("#send")).to_be_visible()
    expect(page.locator("#input")).to_have_value("")
    page.locator("#history .open").click()
    shows(page, "你好", GREETING, "first", "", "second", "")


def test_two_tabs_keep_each_others_turns_and_deletions(chat):
    one, other = chat.tab(), chat.tab()
    chat.generator.gated = True
    send(one, "And?")
    expect(other.locator("article")).to_have_count(4)
    send(other, "html")
    chat.generator.gated = False
    for page in (one, other):
        expect(page.locator(".user .content")).to_have_text(["你好", "And?", "html"])
        expect(page.locator(".assistant .content").nth(1)).to_have_text("That is all.")
        expect(page.locator("#send")).to_be_visible()

    chat.generator.gated = True
    send(one, "Echo")
    expect(other.locator("article")).to_have_count(8)
    other.click("#history .remove")
    shows(one)
    chat.generator.gated = False
    expect(one.locator("#send")).to_be_visible()
    other.reload()
    expect(other.locator("#history .open")).to_have_count(0)


# From here on the tab reads what it has now, and its own writes: another's are still on their way.
LAG = """() => { const seen = { ...localStorage }, { setItem } = Storage.prototype;
  Storage.prototype.getItem = (key) => seen[key] ?? null;
  Storage.prototype.setItem = (key, value) => setItem.call(localStorage, key, (seen[key] = value)) }"""


def test_a_tab_that_has_not_yet_seen_a_reply_does_not_overwrite_it(chat):
    one, other = chat.tab(), chat.tab()
    chat.generator.gated = True
    send(one, "And?")
    expect(other.locator("article")).to_have_count(4)
    other.evaluate(LAG)
    chat.generator.gated = False
    expect(one.locator("#send")).to_be_visible()
    send(other, "html")
    expect(one.locator(".user .content")).to_have_text(["你好", "And?", "html"])
    expect(one.locator(".assistant .content").nth(1)).to_have_text("That is all.")


def test_a_tab_that_has_not_yet_seen_a_deletion_does_not_undo_it(chat):
    one, other = chat.tab(), chat.tab()
    chat.generator.gated = True
    send(one, "And?")
    expect(other.locator("article")).to_have_count(4)
    one.evaluate(LAG)
    other.click("#history .remove")
    chat.generator.gated = False
    expect(one.locator("#send")).to_be_visible()
    one.reload()
    expect(one.locator("#model")).to_have_text("parrot")
    expect(one.locator("#history .open")).to_have_count(0)


FILL = """() => { for (let size = 2 ** 22, n = 0; size >= 1; ) {
  try { localStorage.setItem(`f${n++}`, "x".repeat(size)) } catch { size /= 2 } } }"""


def test_with_storage_full_a_turn_stays_and_is_saved_once_there_is_room(chat):
    page = chat.tab()
    send(page, "And?")
    shows(page, "你好", GREETING, "And?", "That is all.")
    expect(page.locator("#send")).to_be_visible()
    page.evaluate(FILL)
    page.click("#new")
    send(page, "html")
    shows(page, "html", MARKUP)
    expect(page.locator("#unsaved")).to_be_visible()
    page.locator("#history .remove").last.click()
    expect(page.locator("#unsaved")).to_be_hidden()
    page.reload()
    shows(page, "html", MARKUP)


def test_forgotten_turns_are_marked_and_the_view_stays_where_it_is(chat):
    page = chat.tab()
    page.set_viewport_size({"width": 360, "height": 360})
    chat.generator.gated = True
    send(page, "ab\n" * 50)
    mark = page.locator("article.assistant:last-child .forgot")
    expect(mark).to_contain_text("Turns left out: 1.")
    expect(mark).to_be_in_viewport(ratio=0.9)
    page.evaluate("document.getElementById('messages').scrollTop = 0")
    chat.generator.gated = False
    expect(page.locator("#send")).to_be_visible()
    assert page.evaluate(
        "const list = document.getElementById('messages'); [list.scrollTop, list.scrollHeight > 900]"
    ) == [0, True]


def test_on_a_phone_in_chinese_each_problem_is_seen_for_what_it_is(browser):
    page, _, surprises = watched_page(browser, locale="zh-CN", viewport={"width": 360, "height": 640})
    with local_server(api_key="secret") as server:
        page.goto(server.url)
        page.click("#menu")
        page.fill("#key", "wrong")
        page.get_by_label("系统提示词").fill("字" * 300)
        expect(page.locator("#error")).to_have_text("API 密钥不正确。")
        page.locator("#error").hover()  # which waits until nothing covers it
        boxes = [button.bounding_box() for button in page.locator("button:visible").all()]
        assert min(min(box["width"], box["height"]) for box in boxes) >= 44
        page.fill("#key", "secret")
        page.click("#menu")
        send(page, "你好")
        expect(page.locator("#error")).to_contain_text("系统提示词超出")
        assert page.evaluate("Object.keys(TEXTS.en).sort().join() === Object.keys(TEXTS.zh).sort().join()")
    assert not surprises


def asked(page, text):
    """Send a message, and return the texts that the model is given."""
    with page.expect_request("**/completions") as request:
        send(page, text)
    return [message["content"] for message in request.value.post_data_json["messages"]]


def start_greeting(chat, page):
    """In a new chat, a reply that is held after its first words."""
    page.click("#new")
    chat.generator.gated = True
    send(page, "你好")
    chat.generator.permits.release(len(chat.loaded.tokenizer.encode("你好！")) - 1)
    shows(page, "你好", "你好！")


def test_a_reply_that_never_left_its_thought_stays_in_later_requests(chat):
    page = chat.tab()
    page.click("#new")
    page.get_by_label("Think first").check()
    page.get_by_label("Longest reply").fill("3")
    send(page, "Why?")
    expect(page.locator(".assistant .note")).to_contain_text("Cut at the length limit")
    shows(page, "Why?", "")
    thought = page.locator(".assistant .reasoning").text_content()
    assert thought
    assert asked(page, "And?") == ["Why?", thought, "And?"]


def test_a_question_with_no_reply_stays_in_later_requests(chat):
    page = chat.tab()
    page.route("**/completions", lambda route: None)
    send(page, "unanswered")
    page.reload()
    assert asked(page, "Well?") == ["你好", GREETING, "unanswered", "Well?"]


def test_a_reply_goes_on_while_other_chats_are_opened_deleted_and_brought_back(chat):
    page = chat.tab()
    start_greeting(chat, page)
    page.locator("#history .remove").last.click()
    page.click("#undo")
    shows(page, "你好", GREETING)
    page.click("#new")
    send(page, "html")
    expect(page.locator("#history .running")).to_have_count(2)
    page.click("#stop")  # only the one on the screen
    expect(page.locator("#history .running")).to_have_count(1)
    chat.generator.gated = False
    expect(page.locator("#history .running")).to_have_count(0)
    page.locator("#history .open").nth(-2).click()
    shows(page, "你好", GREETING)
    expect(page.locator(".assistant .note")).to_contain_text("tokens/s")


def test_a_failure_is_shown_in_its_own_chat(chat):
    page, held = chat.tab(), []
    page.route("**/completions", lambda route: held.append(route))
    send(page, "And?")
    page.click("#new")
    eventually(lambda: page.title() and held)  # Playwright hands over events only while it is called
    held[0].abort()
    expect(page.locator("#history .running")).to_have_count(0)
    expect(page.locator("#error")).to_be_hidden()
    page.click("#history .open")
    expect(page.locator("#error")).to_contain_text("Cannot reach the server")
    shows(page, "你好", GREETING, "And?", "")


@pytest.mark.parametrize("emptied_by", ["#new", "#history .remove"])
def test_two_empty_tabs_start_two_chats(chat, emptied_by):
    one = chat.tab()
    one.click(emptied_by)
    other = chat.tab()
    shows(other)
    send(one, "html")
    expect(other.locator("#history .open").first).to_have_text("html")
    other.reload()
    assert asked(other, "你好") == ["你好"]
    shows(one, "html", MARKUP)
    shows(other, "你好", GREETING)


def test_tabs_share_settings_and_language(chat):
    one, other = chat.tab(), chat.tab()
    one.get_by_label("Think first").check()
    one.get_by_label("System prompt").fill("Be brief.")
    expect(other.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(other.get_by_label("Think first")).to_be_checked()
    assert asked(other, "And?")[0] == "Be brief."
    other.click("#language")
    expect(one.locator("#send")).to_have_text("发送")


def test_another_tabs_reply_is_broken_only_once_that_tab_has_gone(chat):
    one = chat.tab()
    start_greeting(chat, one)
    other = chat.tab()
    shows(other, "你好", "你好！")
    expect(other.locator(".assistant .note")).to_have_text("Being written in another tab…")
    one.goto("about:blank")
    expect(other.locator(".assistant .note")).to_have_text("The reply broke off")


@pytest.mark.parametrize("chat", ["v3"], indirect=True)
def test_the_reply_of_a_tab_that_crashed_is_broken_after_a_while(chat):
    page = chat.tab()
    noted = page.evaluate("Object.entries(localStorage).find(([key]) => key.includes('writing.'))[1]")
    page.clock.install(time=int(noted) / 1000)
    page.reload()
    expect(page.locator(".assistant .note")).to_have_text("Being written in another tab…")
    page.clock.fast_forward("02:00")
    expect(page.locator(".assistant .note")).to_have_text("The reply broke off")


@pytest.mark.parametrize("width", [1280, 360])
def test_the_first_click_after_typing_the_key_counts(browser, width):
    page, _, surprises = watched_page(browser, locale="en-US", viewport={"width": width, "height": 720})
    with local_server(api_key="secret") as server:
        page.goto(server.url)
        expect(page.locator("#error")).to_contain_text("API key")
        page.fill("#input", "你好")
        if width < 700:
            page.click("#menu")
        expect(page.locator("#key")).to_be_in_viewport()
        page.get_by_label("Temperature").fill("0")
        page.locator("#key").press_sequentially("secret")
        places = [page.locator(name).bounding_box() for name in ("#send", "#key")]
        page.hover("#send", position={"x": 20, "y": 4})
        page.mouse.down()  # which leaves the field, so the key is tried and the error goes
        expect(page.locator("#error")).to_be_hidden()
        assert [page.locator(name).bounding_box() for name in ("#send", "#key")] == places
        page.mouse.up()
        shows(page, "你好", GREETING)
    assert not surprises


def test_a_click_and_a_selection_outlast_another_tabs_writes(chat):
    one, other = chat.tab(), chat.tab()
    one.evaluate("getSelection().selectAllChildren(document.querySelector('.assistant .content'))")
    other.click("#new")
    send(other, "html")
    expect(one.locator("#history .open")).to_have_text(["html", "你好"])
    assert one.evaluate("getSelection().toString()") == GREETING
    one.locator("#history .open").first.hover()
    one.mouse.down()
    other.get_by_label("Seed").fill("7")
    expect(one.get_by_label("Seed")).to_have_value("7")
    one.mouse.up()
    shows(one, "html", MARKUP)


def test_tokens_that_come_together_are_laid_out_together(chat):
    page, words = chat.tab(), [f" <b>{number}" for number in range(2000)]
    chunks = [json.dumps({"choices": [{"delta": {"content": word}}]}) for word in words]
    stream = "".join(f"data: {chunk}\n\n" for chunk in [*chunks, "[DONE]"])
    page.route("**/completions", lambda route: route.fulfill(body=stream))
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable")
    send(page, "Count.")
    shows(page, "你好", GREETING, "Count.", "".join(words))
    counts = {metric["name"]: metric["value"] for metric in tools.send("Performance.getMetrics")["metrics"]}
    assert 0 < counts["LayoutCount"] < len(words) / 10


def test_the_page_follows_a_restart_and_offers_only_what_the_model_can_do(browser):
    page, _, surprises = watched_page(browser, locale="en-US")
    think, system = page.get_by_label("Think first"), page.get_by_label("System prompt")
    pretrained = page.get_by_text("only pretrained")
    page.clock.install(time=0)
    page.clock.pause_at(60)
    with local_server() as server:
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text("parrot")
        think.check()
        system.fill("Be brief.")
        page.get_by_label("Longest reply").fill("2")
        send(page, "first")
        expect(page.locator(".assistant .note")).to_contain_text("length limit")

    with local_server(name="base", port=server.port, is_chat=False):
        with page.expect_request("**/completions") as request:  # before the page had any other cause to ask
            send(page, "second")
        body = request.value.post_data_json
        assert ([message["content"] for message in body["messages"]], body["open_thinking"]) == (
            ["second"],
            None,
        )
        expect(page.locator("#model")).to_have_text("base")
        expect(pretrained).to_be_visible()
        assert not think.is_visible() and not system.is_visible()
        expect(page.locator("#send")).to_be_visible()

    with local_server(name="plain", port=server.port, model=thoughtless_parrot):
        page.evaluate("dispatchEvent(new Event('focus'))")  # the user comes back from the terminal
        expect(page.locator("#model")).to_have_text("plain")
        assert system.is_visible() and not think.is_visible() and not pretrained.is_visible()

    page.route("**/v1/models", lambda route: route.abort(), times=1)
    send(page, "third")
    expect(page.locator("#error")).to_contain_text("Cannot reach the server")
    expect(page.locator("#model")).to_be_empty()
    with local_server(port=server.port):
        page.clock.fast_forward(10_000)
        expect(page.locator("#model")).to_have_text("parrot")
        expect(page.locator("#error")).to_be_hidden()
        assert think.is_checked() and system.input_value() == "Be brief."

    send(page, "fourth")
    expect(page.locator("#error")).to_contain_text("Cannot reach the server")
    with local_server(port=server.port, api_key="k1"):
        page.clock.fast_forward(10_000)
        expect(page.locator("#error")).to_contain_text("Enter this server's API key")
    assert not surprises


def test_the_focus_returns_to_the_text_box_and_undo_goes_after_a_while(chat):
    page = chat.tab()
    box = page.locator("#input")
    chat.generator.gated = True
    box.fill("And?")
    page.click("#send")
    expect(box).to_be_focused()
    expect(page.locator(".assistant .content").last).to_contain_text("T")
    page.click("#stop")
    expect(box).to_be_focused()
    send(page, "html")
    page.focus("#stop")  # as by Tab. The button goes when the reply ends
    chat.generator.gated = False
    expect(box).to_be_focused()

    page.clock.install(time=0)
    page.clock.pause_at(60)
    for _ in range(2):  # the second deletion gets its full time too
        page.click("#history .remove")
        expect(box).to_be_focused()
        page.clock.fast_forward(9_000)
        page.click("#undo")
    page.click("#history .remove")
    page.clock.fast_forward(10_000)
    expect(page.locator("#deleted")).to_be_hidden()


def test_on_a_phone_what_a_notice_asks_for_is_on_the_screen(browser):
    page, _, surprises = watched_page(browser, locale="en-US", viewport={"width": 360, "height": 640})
    with local_server(api_key="secret") as server:
        page.goto(server.url)
        expect(page.locator("#error")).to_contain_text("API key")
        expect(page.locator("#key")).to_be_in_viewport(ratio=1)
        page.fill("#key", "secret")
        page.click("#menu")
        system = page.get_by_label("System prompt")
        system.fill(filling(server, 245, "system"))  # it fits, but not with any message
        page.click("#menu")
        send(page, "Hello there, how are you?")
        expect(page.locator("#error")).to_contain_text("The system prompt")
        expect(system).to_be_in_viewport(ratio=0.9)
        expect(page.locator("#key")).to_be_hidden()  # it has been accepted
    assert not surprises


def filling(server, tokens, role="user"):
    """A text that makes a prompt of this length."""
    texts = ("~" * size for size in range(1, tokens))
    return next(
        text for text in texts if len(prompt_ids(server, [{"role": role, "content": text}])) == tokens
    )


def test_a_notice_names_the_true_cause(chat):
    page = chat.tab()
    send(page, filling(chat, 255))
    expect(page.locator(".assistant .note").last).to_contain_text("context is full")
    expect(page.locator(".forgot").last).to_contain_text("To leave room")
    page.route("**/completions", lambda route: route.continue_(post_data=" " * (2**20 + 1)))
    send(page, "short")  # as if after a megabyte of history
    expect(page.locator("#error")).to_contain_text("start a new chat")

    chunk = json.dumps({"choices": [{"delta": {"reasoning_content": "Hi"}, "finish_reason": "stop"}]})
    page.route("**/completions", lambda route: route.fulfill(body=f"data: {chunk}\n\ndata: [DONE]\n\n"))
    send(page, "Why?")
    expect(page.locator(".assistant .note").last).to_contain_text("never have learned to think")
