"""The chat page, in a real browser."""

import pytest

from tests.browser import open_browser, watched_page
from tests.scripts.parrot import GREETING, MARKUP
from tests.scripts.server.local_server import eventually, local_server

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
    assert not surprises
