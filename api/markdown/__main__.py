"""The renderer's process. It answers each line of JSON with one, and ends with its input."""

import json
import signal
import sys

from bonsaiq.api.markdown.tree import render

signal.signal(signal.SIGPIPE, signal.SIG_DFL)
for line in sys.stdin:
    print(json.dumps(render(*json.loads(line)), separators=(",", ":")), flush=True)
