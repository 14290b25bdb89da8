"""Which web pages and host names the server answers."""

import httpx
import pytest

from tests.scripts.server.local_server import local_server


@pytest.fixture(scope="module")
def server():
    with local_server() as running:
        yield running


def post(server, headers):
    """As a page can send it without asking first: JSON that calls itself plain text."""
    body, headers = '{"prompt": "a", "max_tokens": 1}', {"Content-Type": "text/plain", **headers}
    return httpx.post(f"{server.url}/v1/completions", content=body, headers=headers)


def refusal(response):
    error = response.json()["error"]
    assert (response.status_code, set(error)) == (403, {"message", "type", "param", "code"})
    return error["message"]


@pytest.mark.parametrize(
    ("origin", "flag"),
    [
        ("https://other.example", "https://other.example"),
        ("http://127.0.0.1:3000", "http://127.0.0.1:3000"),  # another program on this machine
        ("chrome-extension://abc", "chrome-extension://abc"),
        ("null", '"*"'),
        ("file://", '"*"'),
    ],
)
def test_a_foreign_page_is_refused_before_any_work(server, origin, flag):
    steps = len(server.generator.batches)
    for site in ({}, {"Sec-Fetch-Site": "same-site"}, {"Sec-Fetch-Site": "cross-site"}):
        assert f"--cors_origin {flag}" in refusal(post(server, {"Origin": origin, **site}))
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-pocketmind-page"}
    assert refusal(httpx.options(f"{server.url}/v1/completions", headers={"Origin": origin, **asking}))
    assert len(server.generator.batches) == steps


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},  # an SSH tunnel
        {"Origin": "https://chat.example", "Sec-Fetch-Site": "same-origin"},  # a proxy that rewrites Host
        {"Host": "host.docker.internal:8998"},
        {"Host": "host.containers.internal"},
        {"Host": "docker.for.mac.localhost:8998"},
        {"Host": "172.17.0.1:8998"},
        {"Host": "[::1]:8998"},
        {"Host": "[::1]"},
        {"Host": "LocalHost.:8998"},
    ],
    ids=str,
)
def test_its_own_page_tunnels_and_containers_are_answered(server, headers):
    assert post(server, headers).status_code == 200


@pytest.mark.parametrize(
    "name", ["other.example", "localhost.other.example", "127.0.0.1.other.example", "notlocalhost", "[", ""]
)
def test_a_foreign_name_is_refused_though_its_page_looks_like_our_own(server, name):
    own = {"Origin": f"http://{name}:8998", "Sec-Fetch-Site": "same-origin", "X-PocketMind-Page": "1"}
    assert f"--allowed_host {name}" in refusal(post(server, {"Host": f"{name}:8998", **own}))
    for path in ("/", "/v1/models"):
        assert refusal(httpx.get(server.url + path, headers={"Host": name}))


def test_each_flag_allows_what_its_error_says():
    proxied = {"Host": "chat.example", "Origin": "https://chat.example"}
    with local_server(allowed_hosts=["chat.example"], cors_origins=["http://app.example"]) as named:
        assert post(named, proxied).status_code == 200
        assert post(named, {"Origin": "http://app.example"}).status_code == 200
        for headers in ({"Host": "other.example"}, {"Origin": "https://app.example"}, {"Origin": "null"}):
            assert refusal(post(named, headers))
    with local_server(cors_origins=["*"]) as for_all:
        assert post(for_all, {"Origin": "null"}).status_code == 200
    with local_server(api_key="secret") as guarded:
        key = {"Authorization": "Bearer secret"}
        assert (post(guarded, proxied).status_code, post(guarded, proxied | key).status_code) == (401, 200)
        assert refusal(post(guarded, {"Origin": "https://other.example", **key}))
