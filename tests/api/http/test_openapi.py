import re
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from tests.api.served import REFERENCE


def test_the_description_covers_the_routes_and_their_bodies(api):
    description = api.http.get("/openapi.json").json()
    assert {"/v1/jobs", "/v1/jobs/{job_id}/events", "/v1/messages", "/props", "/health"} <= description["paths"].keys()
    body = description["paths"]["/v1/chat/completions"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = jsonschema.Draft202012Validator(body | {"components": description["components"]})
    assert validator.is_valid(REFERENCE[6]["request"] | {"tool_choice": "required", "stop": "x"})
    assert not validator.is_valid({"messages": [{"role": "robot"}]})


@pytest.mark.parametrize("path", ["/", "/docs"])
def test_the_pages_load_nothing_from_elsewhere(api, path):
    page = api.http.get(path)
    assert page.headers["content-security-policy"].startswith("default-src 'self';")
    addresses = re.findall(r'(?:src|href)="([^"]*)"', page.text)
    assert len(addresses) >= 3
    for address in addresses:
        assert "//" not in address
        assert api.http.get("/" + address.removeprefix("./")).is_success


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(api, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{api.url}/openapi.json"]
    options = ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "15", "--seed", "1"]
    # A request may rightly run into its own deadline, or find no free slot.
    (tmp_path / "schemathesis.toml").write_text(
        '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", 503, 504]'
    )
    result = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-1000:]
