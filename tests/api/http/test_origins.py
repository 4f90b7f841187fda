"""Which web pages and host names an API without keys answers."""

import pytest

from bonsaiq.api.http.origins import OriginPolicy, parse_host, parse_origin
from tests.api.harness import Api

FOREIGN = "https://page.example"


def refusal(origin=None, host="127.0.0.1:8080", *, origins=(), hosts=(), is_loopback=True):
    policy = OriginPolicy(origins, hosts, listens_on="127.0.0.1", is_loopback=is_loopback)
    return policy.refusal({"host": host} | ({} if origin is None else {"origin": origin}))


@pytest.mark.parametrize(
    "origin",
    [
        *(None, "http://127.0.0.1:8080", "http://localhost:3000", "https://localhost", "http://[::1]:5173"),
        *("http://127.8.8.8", "http://tauri.localhost", "tauri://localhost", "app://obsidian.md", "file://"),
        *("vscode-webview://1a2b", "chrome-extension://abcd"),
    ],
)
def test_origins_of_this_machine(origin):
    assert refusal(origin) is None


@pytest.mark.parametrize(
    "origin",
    [
        *(FOREIGN, "null", "", "*", "HTTP://PAGE.EXAMPLE", "http://192.0.2.1:8080", "http://[2001:db8::1]", "http://["),
        *("http://localhost.page.example", "http://127.0.0.1.page.example", "http://mylocalhost", "page.example"),
        *("http://localhost@page.example", "http://localhost:port", "http://", "http://a..b"),
    ],
)
def test_foreign_origins(origin):
    assert "--allow-origin" in refusal(origin)
    assert "--allow-origin" in refusal(origin, "llm.example", is_loopback=False, origins=["https://other.example"])
    assert refusal(origin, origins=["*"]) is None


def test_an_allowed_origin_is_matched_whole_however_it_was_typed():
    for typed in (FOREIGN, "HTTPS://Page.Example/", "https://page.example:443"):
        assert refusal(FOREIGN, origins=[typed]) is None
    for other in ("http://page.example", "https://page.example:8443", "https://sub.page.example"):
        assert refusal(other, origins=[FOREIGN])
    assert refusal("null", origins=["null"]) is None
    assert refusal("https://xn--bcher-kva.example", origins=["https://bücher.example"]) is None


def test_host_names():
    for host in ("localhost", "LocalHost.:80", "[::1]:8080", "0.0.0.0:8080", "host.docker.internal:8080", ""):
        assert refusal(host=host) is None
    for host in ("page.example:8080", "localhost.page.example", "localhost@page.example", "[", "*"):
        assert "--allow-host" in refusal(f"http://{host}", host)
        assert "--allow-host" in refusal(host=host)
    assert refusal("https://llm.example", "llm.example", hosts=["LLM.example:8080"]) is None
    assert refusal(host="llm.example", hosts=["*"]) is None


def test_beyond_loopback_any_name_serves_until_some_are_listed():
    assert refusal("http://llm.example:8080", "llm.example:8080", is_loopback=False) is None
    assert refusal("http://llm.example:81", "llm.example:8080", is_loopback=False)
    assert refusal(host="llm.example", hosts=["other.example"], is_loopback=False)


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((parse_origin, text) for text in ("page.example", "https://page.example/chat", "https://*.example")),
        *((parse_host, text) for text in ("http://llm.example", "*.example", "")),
    ],
)
def test_a_flag_that_could_never_match_is_refused(parse, text):
    with pytest.raises(ValueError, match="looks like"):
        parse(text)


def test_a_foreign_page_gets_no_answer_and_queues_nothing(api):
    tenant = {"X-Tenant": "visited"}
    preflight = {"Origin": FOREIGN, "Access-Control-Request-Method": "POST"}
    for response in (
        api.post("/v1/jobs", tenant | {"Origin": FOREIGN}, prompt="Hi"),
        api.post("/v1/jobs", tenant | {"Host": "page.example"}, prompt="Hi"),
        api.http.options("/v1/jobs", headers=preflight),
        api.http.get("/v1/jobs", headers={"Origin": "null"}),
    ):
        assert (response.status_code, response.json()["error"]["type"]) == (403, "permission_error")
        assert "access-control-allow-origin" not in response.headers
    assert api.jobs(tenant) == []
    assert api.log.count(FOREIGN) == 1
    assert api.http.get("/v1/jobs", headers={"Origin": api.url}).headers["access-control-allow-origin"] == "*"


def test_the_flags(shared_redis):
    options = ["--allow-origin", "https://other.example", "--allow-origin", FOREIGN, "--allow-host", "llm.example"]
    with Api(shared_redis.url, *options) as api:
        headers = {"Origin": FOREIGN, "Host": "llm.example"}
        assert api.http.get("/v1/jobs", headers=headers).is_success
        assert api.http.options("/v1/jobs", headers=headers | {"Access-Control-Request-Method": "DELETE"}).is_success
        assert api.http.get("/v1/jobs", headers={"Origin": "https://third.example"}).status_code == 403
