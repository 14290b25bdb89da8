"""In a real browser: another site's page is refused, and our own works behind a reverse proxy."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

from tests.browser import open_browser
from tests.scripts.parrot import GREETING
from tests.scripts.server.local_server import local_server
from tests.scripts.server.test_chat_page import send, shows


@contextmanager
def proxy_to(url):
    """It rewrites Host, as nginx does. It also drops Sec-Fetch-Site, which plain HTTP on a network lacks."""

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {k: v.strip() for k, v in self.headers.items() if k not in ("Host", "Sec-Fetch-Site")}
            answer = httpx.request(self.command, url + self.path, content=body, headers=headers)
            self.send_response(answer.status_code)
            # No Content-Security-Policy, so that the page can also stand for a foreign one.
            self.send_header("Content-Type", answer.headers["content-type"])
            self.end_headers()
            self.wfile.write(answer.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()


# With "no-cors" the browser sends the request unasked, but drops the header. With "cors" it asks first.
POST = """([url, mode]) => fetch(`${url}/v1/completions`, {
  method: "POST", mode, body: '{"prompt": "a"}', headers: { "X-PocketMind-Page": "1" } }).catch(() => {})"""


def test_the_page_works_through_a_proxy_but_cannot_call_across_origins():
    with open_browser() as browser, local_server() as server, proxy_to(server.url) as proxy:
        page = browser.new_page(locale="en-US")
        page.goto(proxy)
        for mode in ("no-cors", "cors"):
            with page.expect_request("**/v1/completions"):
                page.evaluate(POST, [server.url, mode])
        assert not server.generator.batches
        page.get_by_label("Temperature").fill("0")
        send(page, "你好")
        shows(page, "你好", GREETING)
