"""Flags, variables and children's command lines, all from one settings class."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from bonsaiq.api.config import ApiConfig
from bonsaiq.cli.commands import serve
from bonsaiq.cli.settings import command_line, with_flags
from bonsaiq.settings import Flag
from bonsaiq.worker.config import WorkerConfig
from tests.support.paths import ROOT

URL = "redis://:hunter2@queue.invalid"


def parse(settings_class, words, variables=None):
    """The settings that a command gets, or its complaint."""
    app, got = typer.Typer(add_completion=False, rich_markup_mode=None), []

    def command(settings: settings_class):
        got.append(settings)

    app.command()(with_flags(command))
    environment = {"BONSAIQ_REDIS_URL": URL, "BONSAIQ_DATA_DIR": None} | (variables or {})
    result = CliRunner().invoke(app, words, env=environment, catch_exceptions=False)
    assert result.exit_code == (0 if got else 2)
    return got[0] if got else result.output


def test_a_flag_beats_its_variable_which_beats_the_default():
    variables = {"BONSAIQ_LEASE": "3.5", "BONSAIQ_SLOTS": "7", "BONSAIQ_MODEL": "my models/a,b.gguf"}
    expected = WorkerConfig(redis_url=URL, model="my models/a,b.gguf", lease_s=3.5, slots=4, kv_type="f16")
    assert parse(WorkerConfig, ["--slots", "4", "--kv-type", "F16"], variables) == expected


@pytest.mark.parametrize(
    ("flag", "value"), [("--lease", "nan"), ("--lease", "0.1"), ("--name", "a\nb"), ("--draft", "12"), ("--slots", "x")]
)
def test_a_bad_value_names_its_flag(flag, value):
    assert f"Invalid value for '{flag}'" in parse(WorkerConfig, ["--model", "m", flag, value])


@pytest.mark.parametrize(
    "settings",
    [
        WorkerConfig(redis_url=URL, model="--odd name", name="-n", lease_s=0.75, checkpoints=0, one_of=3),
        ApiConfig(redis_url=URL, host="", port=0, config=Path("a b.toml"), no_auth=True, log_format="json"),
    ],
)
def test_a_child_gets_the_same_settings_and_no_password_in_its_command_line(settings):
    words, variables = command_line("child", settings)
    assert "hunter2" not in " ".join(words)
    assert parse(type(settings), words[words.index("child") + 1 :], variables) == settings


def test_a_tuple_repeats_and_its_variable_is_a_list():
    @dataclasses.dataclass(frozen=True)
    class Settings:
        colour: Annotated[tuple[str, ...], Flag()] = ()

    assert parse(Settings, []) == Settings()
    for words, variables in (["--colour", "red", "--colour", "blue"], {}), ([], {"BONSAIQ_COLOUR": "red, blue"}):
        assert parse(Settings, words, variables) == Settings(("red", "blue"))
    assert command_line("child", Settings(("red", "blue")))[0][-2:] == ["--colour=red", "--colour=blue"]


def test_the_manual_has_every_flag_of_serve():
    flags = {option.opts[0] for option in typer.main.get_command(serve.app).params if not option.hidden}
    assert {"--port", "--slots", "--workers"} < flags
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs/commands.md").read_text()))
