"""bonsaiq worker"""

import typer

from bonsaiq.cli.logs import set_up_logging
from bonsaiq.cli.settings import with_flags
from bonsaiq.models.description import Model
from bonsaiq.models.load import load_model
from bonsaiq.worker.config import WorkerConfig

app = typer.Typer(add_completion=False)


def describe(config: WorkerConfig) -> Model:
    """Fetches the model and reads its headers. A template file that does not compile is refused here."""
    described = load_model(config.model, config.mtp, config.chat_template)
    if config.chat_template:
        from bonsaiq.api.chat import template

        template.ChatTemplate(described.card.chat_template or "", {}).check()
    return described


@app.command()
@with_flags
def worker(config: WorkerConfig) -> None:
    """Serve a model from the queue. SIGTERM drains; Ctrl-C hands the jobs back at once."""
    from bonsaiq.worker.main import run  # slow to import, and `serve` needs only `describe`

    set_up_logging(config.log_format)
    run(config, describe)
