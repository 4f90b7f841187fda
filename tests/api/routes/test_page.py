import psutil

from bonsaiq.api.routes.page import MAX_MARKDOWN_CHARS
from tests.support.redis_server import wait_until


def test_markdown_is_rendered_by_a_process_that_is_replaced_if_it_dies(api):
    expected = [["p", {}, ["em", {}, "盆栽"]]]
    assert api.whole("/web/markdown", text="*盆栽*")["blocks"] == expected
    (renderer,) = [child for child in psutil.Process(api.process.pid).children() if "markdown" in child.cmdline()[-1]]
    renderer.kill()
    wait_until(lambda: renderer.status() == psutil.STATUS_ZOMBIE, "the renderer to die")
    assert api.whole("/web/markdown", text="*盆栽*")["blocks"] == expected


def test_too_long_a_text_is_refused(api):
    response = api.post("/web/markdown", text="a" * (MAX_MARKDOWN_CHARS + 1))
    assert response.status_code == 400 and response.json()["error"]["message"].startswith("text:")


def test_a_file_that_the_browser_has_is_not_sent_again(api):
    tag = api.http.get("/web/main.js").headers["etag"]
    assert api.http.get("/web/main.js", headers={"If-None-Match": tag}).status_code == 304
    assert api.http.get("/web/docs.js", headers={"If-None-Match": tag}).status_code == 200
    assert api.http.get("/web/%2e%2e/routes/page.py").status_code == 404
