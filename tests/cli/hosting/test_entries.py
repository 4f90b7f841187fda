"""The models that flags and [models.NAME] tables ask for."""

from dataclasses import replace
from pathlib import Path

import pytest

from bonsaiq.cli.commands.serve import _models_of_the_variable
from bonsaiq.cli.hosting.entries import Entry, read_entries
from bonsaiq.cli.settings import command_line
from bonsaiq.protocol.errors import BonsaiqError
from bonsaiq.worker.config import WorkerConfig

BASE = WorkerConfig(redis_url="", model="", slots=3)


@pytest.fixture
def read(tmp_path):
    def read(text, *models, **flags):
        (tmp_path / "config.toml").write_bytes(text.encode())
        return read_entries(Entry(replace(BASE, **flags), None), models, tmp_path / "config.toml")

    return read


@pytest.mark.parametrize(("start", "line_end"), [("", "\n"), ("\ufeff", "\r\n")])
def test_a_table_overrides_the_flags_that_all_models_share(read, start, line_end):
    lines = ['[models."b.5"]', 'model = "b.gguf"', "ctx-size = 99", 'kv_type = "F16"', "draft = 4", "lease = 2"]
    lines += ["workers = 2", 'chat_template = "t.jinja"', "[models.c]", 'model = "c.gguf"', "slots = 1"]
    own = {"ctx_size": 99, "kv_type": "f16", "draft": "4", "lease_s": 2, "chat_template": Path("t.jinja")}
    assert read(start + line_end.join(lines), "a.gguf", name="a", mtp="head.gguf") == [
        Entry(replace(BASE, model="a.gguf", name="a", mtp="head.gguf"), None),
        Entry(replace(BASE, model="b.gguf", name="b.5", **own), 2),
        Entry(replace(BASE, model="c.gguf", name="c", slots=1), None),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ctxsize = 1", "'ctxsize' is not a setting of one model; is it ctx_size"),
        ("port = 1", "'port' is not a setting"),
        ('redis_url = "x"', "'redis_url' is not a setting"),
        ("one_of = 2", "'one_of' is not a setting"),
        ("slots = 0", "slots: should be at least 1"),
        ("workers = 257", "workers: should be at most 256"),
        ("slots = 1.5", "slots: should be a valid integer"),
        ("slots = true", "slots: should be one text or number"),
        ("slots = [1]", "slots: should be one text or number"),
        ('mtp = "\\u0000"', "mtp: should be one text or number"),
        ("lease = nan", "lease: nan is not a number"),
        ('kv_type = "q4"', "kv_type: should be 'q8' or 'f16'"),
        ("memory_limit = 8", "memory_limit: give a size such as"),
        ("ctx_size = 1\nctx-size = 2", "ctx-size is given twice"),
        ('[models.qwen2.5]\nmodel = "x"', "a name with a dot needs quotes"),
        ("[models.other]", "it needs a `model`"),
        ('[models."a\\nb"]\nmodel = "x"', "name: a name is 1 to 200 printable characters"),
    ],
)
def test_a_bad_table_is_one_line_that_names_it(read, line, message):
    with pytest.raises(BonsaiqError, match=rf"^\S+config.toml: \[models\.[^\n]+\]: {message}"):
        read(f'[models.oak]\nmodel = "oak.gguf"\n{line}')


def test_what_cannot_be_meant_is_refused(read):
    with pytest.raises(BonsaiqError, match="no model is named"):
        read("")
    with pytest.raises(BonsaiqError, match="--name is for a single --model"):
        read("", "a", "b", name="n")
    with pytest.raises(BonsaiqError, match="at most 64"):
        read("", *map(str, range(65)))


def test_the_variable_is_a_list_unless_it_names_one_file(tmp_path, monkeypatch):
    (path := tmp_path / "my models, old.gguf").touch()
    for text, models in [(str(path), [str(path)]), ("my a.gguf, o/b:Q8_0", ["my a.gguf", "o/b:Q8_0"]), ("", [])]:
        monkeypatch.setenv("BONSAIQ_MODEL", text)
        assert _models_of_the_variable() == models


def test_a_worker_does_not_inherit_another_models_variable():
    assert command_line("worker", BASE)[1]["BONSAIQ_MTP"] == ""
