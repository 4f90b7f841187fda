"""bonsaiq pull"""

from typing import Annotated

import typer

from bonsaiq.models.identity import weights_digest
from bonsaiq.models.load import load_model

app = typer.Typer(add_completion=False)


@app.command()
def pull(
    model: Annotated[
        str, typer.Argument(envvar="BONSAIQ_MODEL", help="owner/repo, to which @REVISION and :QUANT may be added.")
    ],
    mtp: Annotated[str | None, typer.Option(envvar="BONSAIQ_MTP", help="An MTP head to fetch with it.")] = None,
    mmproj: Annotated[
        str | None, typer.Option(envvar="BONSAIQ_MMPROJ", metavar="FILE|none", help="none leaves its vision tower out.")
    ] = None,
) -> None:
    """Download a model into the Hugging Face cache, or update it there. Check it, and print where its weights lie."""
    pulled = load_model(model, mtp, mmproj=mmproj, update=True)
    weights_digest(pulled)  # Remembered, so that the first worker need not wait for it.
    paths = [tensor.path for tensor in pulled.tensors.values()]
    if pulled.tower:
        weights_digest(pulled.tower)
        paths += [file.path for file in pulled.tower.files]
    for path in dict.fromkeys(paths):
        print(path)
