"""Turns settings into a command's flags, and back into a child's command line."""

import dataclasses
import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Annotated, Any, get_origin

import typer

from bonsaiq.settings import Flag


def _flag_name(field: str) -> str:
    return "--" + field.removesuffix("_s").replace("_", "-")


def _variable(field: str) -> str:
    return "BONSAIQ_" + field.removesuffix("_s").upper()


def _parameters(function_or_settings: Any) -> list[inspect.Parameter]:
    return list(inspect.signature(function_or_settings).parameters.values())


def _flag_of(parameter: inspect.Parameter) -> Flag | None:
    return next((note for note in getattr(parameter.annotation, "__metadata__", ()) if isinstance(note, Flag)), None)


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Spreads each parameter that is a settings class into flags. Of those that share a name the last holds."""
    own = _parameters(command)
    classes: dict[str, Any] = {each.name: each.annotation for each in own if dataclasses.is_dataclass(each.annotation)}
    spread: dict[str, inspect.Parameter] = {}
    for parameter in own:
        parts = _parameters(classes[parameter.name]) if parameter.name in classes else [parameter]
        spread |= {part.name: part for part in parts}

    @functools.wraps(command)
    def run(**given: Any) -> None:
        values = {name: _checked(spread[name], value) for name, value in given.items()}
        values |= {name: _call(settings, values) for name, settings in classes.items()}
        _call(command, values)

    options = [_option(parameter) for parameter in spread.values()]
    run.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    run.__annotations__ = {option.name: option.annotation for option in options}
    return run


def _call(function: Callable[..., object], values: dict[str, Any]) -> object:
    return function(**{parameter.name: values[parameter.name] for parameter in _parameters(function)})


def _repeats(parameter: inspect.Parameter) -> bool:
    return get_origin(parameter.annotation.__origin__) is tuple


def _option(parameter: inspect.Parameter) -> inspect.Parameter:
    parameter = parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
    if not (flag := _flag_of(parameter)):
        return parameter
    option = typer.Option(
        _flag_name(parameter.name),
        envvar=_variable(parameter.name),
        help=flag.help,
        min=flag.min,
        max=flag.max,
        metavar=flag.metavar,
        hidden=flag.hidden,
        case_sensitive=False,
    )
    if _repeats(parameter):
        return parameter.replace(annotation=Annotated[list[str] | None, option], default=None)
    return parameter.replace(annotation=Annotated[parameter.annotation.__origin__, option])


def _checked(parameter: inspect.Parameter, value: Any) -> Any:
    if not (flag := _flag_of(parameter)):
        return value
    if _repeats(parameter):
        value = tuple(part for words in value or () for part in words.replace(",", " ").split())
    try:
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, float) and math.isnan(item):  # it passes every range check
                raise ValueError("nan is not a number")
            if flag.check and item is not None:
                flag.check(item)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"'{_flag_name(parameter.name)}'") from None
    return value


def command_line(command: str, settings: object) -> tuple[list[str], dict[str, str]]:
    """The words and variables that run `bonsaiq COMMAND` with these settings."""
    words, variables = [sys.executable, "-P", "-m", "bonsaiq.cli", command], {}
    for parameter in _parameters(type(settings)):
        name, value, flag = _flag_name(parameter.name), getattr(settings, parameter.name), _flag_of(parameter)
        if flag and flag.secret:
            variables[_variable(parameter.name)] = value
        elif value is True:
            words.append(name)
        elif value is not None and value is not False:
            words += [f"{name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return words, variables
