"""bonsaiq worker"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from bonsaiq.cli.hosting.survey import write_survey
from bonsaiq.cli.logs import set_up_logging
from bonsaiq.cli.settings import with_flags
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.protocol.card import ModelCard
from bonsaiq.protocol.errors import InvalidRequest
from bonsaiq.settings import Flag
from bonsaiq.text.tokenizer import Tokenizer
from bonsaiq.worker.config import WorkerConfig
from bonsaiq.worker.model.numa import pin

log = logging.getLogger(__name__)
app = typer.Typer(add_completion=False)


def describe(config: WorkerConfig) -> Model:
    """Fetches the model and reads its headers. A template file that does not compile is refused here."""
    described = load_model(
        config.model,
        config.mtp,
        config.chat_template,
        mmproj=config.mmproj,
        image_max_tokens=config.image_max_tokens,
        ctx_size=config.ctx_size,
    )
    if config.chat_template:
        from bonsaiq.api.chat import template

        template.ChatTemplate(described.card.chat_template or "", {}).check()
    return described


def log_chat_format(card: ModelCard, tokenizer: Tokenizer) -> None:
    from bonsaiq.api.chat.formats.chat_format import ChatFormat
    from bonsaiq.api.chat.template import NO_TEMPLATE

    if card.encoder:
        log.info("%s can %s, and does not chat", card.name, card.task)
        return
    if card.images:
        log.info("%s reads images, of up to %d tokens", card.name, card.images.max_tokens)
    if not card.chat_template:
        log.warning("%s %s", card.name, NO_TEMPLATE)
        return
    chat_format = ChatFormat(card, tokenizer)
    try:
        chat_format.template.check()
    except InvalidRequest as error:
        log.warning("%s cannot chat until --chat-template replaces its template: %s", card.name, error)
    else:
        log.info("%s %s", card.name, chat_format.summary())


@app.command()
@with_flags
def worker(config: WorkerConfig, survey: Annotated[Path | None, Flag(hidden=True)] = None) -> None:
    """Serve a model from the queue. SIGTERM drains; Ctrl-C hands the jobs back at once."""
    set_up_logging(config.log_format)
    if survey:
        write_survey(config, describe, survey)
        return
    if config.numa_node is not None:
        pin(config.numa_node)

    from bonsaiq.diagnostics.gpu_self_check import check_kernels
    from bonsaiq.worker.main import run  # slow to import, and a survey does not need it

    if config.device == "cuda":
        check_kernels()  # a missing or faulty card should not wait for the model to download
    run(config, describe, log_chat_format)
