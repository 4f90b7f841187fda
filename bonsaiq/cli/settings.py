"""Turns settings into a command's flags, and back into a child's command line."""

import dataclasses
import difflib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_origin

import typer
from pydantic import TypeAdapter, ValidationError

from bonsaiq.settings import Flag


def flag_name(field: str) -> str:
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
        flag_name(parameter.name),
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
            _check(flag, item)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=f"'{flag_name(parameter.name)}'") from None
    return value


def _check(flag: Flag, value: Any) -> None:
    if isinstance(value, float) and math.isnan(value):  # it passes every range check
        raise ValueError("nan is not a number")
    if flag.check and value is not None:
        flag.check(value)


def from_table(types: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """The values of fields, from a TOML table whose keys are their flags with - or _. Raises ValueError."""
    flags = {name: note for name, kind in types.items() for note in kind.__metadata__ if not note.hidden}
    names = {flag_name(name).removeprefix("--").replace("-", "_"): name for name in flags}
    values = {}
    for key, value in table.items():
        if (name := names.get(key.replace("-", "_"))) is None:
            close = difflib.get_close_matches(key[:100].lower(), names, n=1)
            raise ValueError(f"{key!r:.100} is not a setting of one model" + "".join(f"; is it {c}?" for c in close))
        if name in values:
            raise ValueError(f"{key} is given twice")
        try:
            values[name] = _parsed(types[name].__origin__, flags[name], value)
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    return values


def _parsed(kind: Any, flag: Flag, value: Any) -> Any:
    """A value is read as its flag's word would be, so `draft = 4` is `--draft 4`."""
    if not isinstance(value, str | int | float) or isinstance(value, bool) != (kind is bool) or "\0" in str(value):
        raise ValueError("should be true or false" if kind is bool else "should be one text or number")
    try:
        value = TypeAdapter(kind).validate_python(str(value).lower() if get_origin(kind) is Literal else str(value))
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Input ")) from None
    if flag.min is not None and value < flag.min:
        raise ValueError(f"should be at least {flag.min:g}")
    if flag.max is not None and value > flag.max:
        raise ValueError(f"should be at most {flag.max:g}")
    _check(flag, value)
    return value


def command_line(command: str, settings: object) -> tuple[list[str], dict[str, str]]:
    """The words and variables that run `bonsaiq COMMAND` with these settings."""
    words, variables = [sys.executable, "-P", "-m", "bonsaiq.cli", command], {}
    for parameter in _parameters(type(settings)):
        name, value, flag = flag_name(parameter.name), getattr(settings, parameter.name), _flag_of(parameter)
        if flag and flag.secret:
            variables[_variable(parameter.name)] = value
        elif value is True:
            words.append(name)
        elif value is None or value is False:
            variables[_variable(parameter.name)] = ""  # or the child would inherit a value that was not meant for it
        else:
            words += [f"{name}={item}" for item in (value if isinstance(value, tuple) else [value])]
    return words, variables
