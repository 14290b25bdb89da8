"""Batching, the queue, and clients that leave."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from pocketmind.errors import RunError
from tests.dataset.corpora import chat
from tests.scripts.parrot import GREETING, MARKUP
from tests.scripts.server.local_server import eventually, local_server


def reply_to(server, question, **options):
    options = {"model": "any", "temperature": 0, **options}
    return (
        server.client.chat.completions.create(messages=chat(question), **options).choices[0].message.content
    )


def open_request(server, body, declared=None):
    """A connection that has sent `body`, and reads nothing."""
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port), timeout=60)
    size = declared or len(body)
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def held(server):
    return len(server.engine._unfinished)


def test_concurrent_requests_share_passes_and_keep_their_own_replies():
    expected = {"你好": GREETING, "html": MARKUP, "Why?": "Because."}
    questions = [*expected] * 4
    with local_server(slots=8) as server, ThreadPoolExecutor(12) as pool:
        server.generator.gated = True
        replies = pool.map(lambda question: reply_to(server, question), questions)
        eventually(lambda: held(server) == 12)
        server.generator.gated = False
        assert list(replies) == [expected[question] for question in questions]
        assert max(server.generator.batches) == 8


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_leaving_frees_places(stream):
    body = json.dumps({"messages": chat("Echo"), "stream": stream, "stop_loops": False, "temperature": 0})
    with local_server(slots=1, queue=1) as server:
        server.generator.gated = True
        running = open_request(server, body.encode())
        eventually(lambda: server.generator.active)
        waiting = open_request(server, body.encode())
        eventually(lambda: held(server) == 2)
        with pytest.raises(openai.RateLimitError) as refusal:  # while no pass can run, so it did not wait
            reply_to(server, "你好")
        assert (refusal.value.code, refusal.value.response.headers["retry-after"]) == ("queue_full", "1")

        waiting.close()
        eventually(lambda: held(server) == 1)
        running.close()
        eventually(lambda: held(server) == 0)
        server.generator.gated = False
        eventually(lambda: not server.generator.active)
        assert len(server.generator.batches) == 1  # only the pass that was already under way
        assert reply_to(server, "你好") == GREETING
        with pytest.raises(openai.BadRequestError, match="2 completions"):
            reply_to(server, "你好", n=3)


def test_a_stalled_or_oversized_upload_is_refused_unread():
    with local_server(body_seconds=0.1) as server:
        for declared, status in ((100, b" 408 "), (10**9, b" 413 ")):
            with open_request(server, b"{", declared) as connection:
                assert status in connection.recv(100)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("method", ["start_group", "step"])
def test_a_failed_pass_is_an_error_and_the_server_carries_on(monkeypatch, method, stream):
    def fail(*_):
        raise RunError("The model's output is not finite.")

    with local_server(slots=1) as server:
        with monkeypatch.context() as patch, pytest.raises(openai.APIError, match="not finite"):
            patch.setattr(server.generator, method, fail)
            list(server.client.chat.completions.create(model="any", messages=chat("你好"), stream=stream))
        assert reply_to(server, "你好") == GREETING
