"""Keys and origins. Every request goes to the test's own loopback port, whatever its headers say."""

import pytest

import dotspec
from dotspec.server import create_app
from dotspec.server.app import POSTS
from tests.server.live import MESSAGES, TEXT, refusal, running

PAGE = "http://app.example:3000"


def post(live, **headers):
    return live.http.post(TEXT, content='{"prompt": "a", "max_tokens": 1}', headers=headers)


def preflight(live, origin):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-api-key"}
    return live.http.options(TEXT, headers={"origin": origin} | asking)


def test_the_key(tiny):
    with running(dotspec.load(tiny, backend="numpy"), api_key="secret") as live:
        assert live.chat(max_tokens=1).usage.completion_tokens == 1
        assert post(live, **{"x-api-key": "secret", "authorization": "Bearer other"}).status_code == 200
        assert post(live, authorization="Bearer secret", origin=PAGE).status_code == 200
        for path in "/health", "/", "/docs":
            assert live.http.get(path).status_code == 200
        guarded = [("POST", path) for path in POSTS] + [
            ("GET", p) for p in ("/v1/models", "/metrics", "/tokenizer_info")
        ]
        for method, path in guarded:
            assert live.http.request(method, path).json()["error"]["type"] == "authentication_error"
        for value in b"Bearer", b"Bearer secre", b"Bearer secrets", b"Basic secret", b"secret", b"Bearer \xe9":
            assert refusal(post(live, authorization=value), 401)["code"] == "invalid_api_key"
        wrong = live.http.post(MESSAGES, headers={"x-api-key": "secre"})
        assert (wrong.status_code, wrong.json()["type"]) == (401, "error")
        with pytest.raises(dotspec.DotspecError, match="empty"):
            create_app(live.engine, name="model", api_key="")


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://localhost:8080", "localhost:8080", 200),
        ("http://127.0.0.1:8080", "127.0.0.1:8080", 200),
        ("http://[::1]:8080", "[::1]:8080", 200),
        ("https://192.0.2.7", "192.0.2.7", 200),
        (PAGE, "127.0.0.1:8080", 403),
        ("http://other.example", "other.example", 403),  # a name that was pointed at this machine
        ("http://localhost.other.example", "localhost.other.example", 403),
        ("http://127.0.0.1.other.example", "127.0.0.1.other.example", 403),
        ("http://localhost:3000", "localhost:8080", 403),
        ("null", "localhost:8080", 403),
        ("", "localhost:8080", 403),
        ("http://[", "[", 403),
    ],
)
def test_a_keyless_server_serves_only_its_own_page(fable, origin, host, status):
    response = post(fable, origin=origin, host=host)
    assert response.status_code == status and "access-control-allow-origin" not in response.headers
    if status == 403:
        assert "--allow-origin" in refusal(response, 403)["message"]
    assert post(fable, host="other.example").status_code == 200  # no Origin, so no page


@pytest.mark.parametrize("key", [None, "secret"])
def test_named_origins_get_cors_headers(tiny, key):
    named = ["HTTP://App.example:3000/", "https://b.example:443"]
    with running(dotspec.load(tiny, backend="numpy"), allow_origins=named, api_key=key) as live:
        for origin in PAGE, "https://b.example":
            for response in post(live, origin=origin, authorization="Bearer secret"), preflight(live, origin):
                assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, origin)
        other = post(live, origin="http://c.example", authorization="Bearer secret")
        assert other.status_code == (200 if key else 403) and "access-control-allow-origin" not in other.headers
        assert preflight(live, "http://c.example").is_error


def test_every_origin_and_no_origin(tiny):
    with running(dotspec.load(tiny, backend="numpy"), allow_origins=["*"]) as live:
        assert post(live, origin=PAGE).headers["access-control-allow-origin"] == "*"
        for slip in "localhost:3000", "http://a.example/page", "", "http://a.example,http://b.example":
            with pytest.raises(dotspec.DotspecError, match="not an origin"):
                create_app(live.engine, name="model", allow_origins=[slip])
