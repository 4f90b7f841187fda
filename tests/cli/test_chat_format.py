"""What a worker says of its model's chat format when it starts."""

import logging

import pytest

from bonsaiq.cli.commands.worker import log_chat_format
from bonsaiq.models.load import CHATML
from tests.api.served import served


@pytest.mark.parametrize(
    ("changes", "level", "words"),
    [
        ({}, "INFO", "thinks after <think> and calls tools in its own syntax (qwen-xml)"),
        ({"chat_template": CHATML + "{# <tool_call><function= #}"}, "INFO", "it gets the fallback"),
        ({"chat_template": None}, "WARNING", "--chat-template chatml"),
        ({"chat_template": "{% if %}"}, "WARNING", "--chat-template replaces its template"),
    ],
)
def test_the_log_names_the_format(caplog, changes, level, words):
    caplog.set_level(logging.INFO)
    log_chat_format(served().card.model_copy(update=changes), served().tokenizer)
    [record] = caplog.records
    assert record.levelname == level and words in record.message
