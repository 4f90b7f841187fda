"""One module for each command. Each holds a Typer called `app`."""
