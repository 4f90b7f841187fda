import json
import subprocess
import sys
from datetime import datetime

SCRIPT = """
import logging, sys, warnings
from bonsaiq.cli.logs import set_up_logging

set_up_logging(sys.argv[1])
log = logging.getLogger("bonsaiq.test")
log.info("Job %s waits", "j1", extra={"job": "j1", "tenant": "ann"})
log.warning("Model %s", "x\\n2026-01-01 00:00:00 INFO forged\\x1b[2J")
logging.getLogger("library").info("chatter")
try:
    int(sys.argv[2])
except ValueError:
    log.exception("It broke")
warnings.warn("Mind this")
"""


def log_lines(log_format):
    command = [sys.executable, "-c", SCRIPT, log_format, "a user's prompt"]
    said = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not any(unwanted in said for unwanted in ("a user's prompt", "chatter", "\x1b"))
    return said.splitlines()


def test_json_is_one_object_for_each_record():
    queued, odd, broken, warned = map(json.loads, log_lines("json"))
    assert datetime.fromisoformat(queued.pop("time")).utcoffset().total_seconds() == 0
    assert queued.pop("pid") > 0
    assert queued == {
        "level": "info",
        "logger": "bonsaiq.test",
        "message": "Job j1 waits",
        "job": "j1",
        "tenant": "ann",
    }
    assert odd["message"].endswith("forged\x1b[2J")
    assert broken["exception"].endswith("ValueError")
    assert "Mind this" in warned["message"]


def test_text_starts_a_line_only_for_a_record():
    lines = log_lines("text")
    assert [line.split()[2] for line in lines if not line.startswith(" ")] == ["INFO", "WARNING", "ERROR", "WARNING"]
    assert "    ValueError" in lines
