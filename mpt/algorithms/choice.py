"""Turns the `algorithm.loss` and `algorithm.advantage` keys into functions."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mpt.errors import UsageError, require
from mpt.plugins import load_callable

_DIVISORS = ("length", "temperature_pos", "temperature_neg")


def choose_function(
    key: str, name: str, arguments: Mapping[str, Any], built_ins: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """The named function with its arguments bound and checked, so that a mistake shows before any model loads."""
    require(name in built_ins or ":" in name, f"{key}={name} is not {' or '.join(built_ins)} or file.py:name.")
    function = built_ins.get(name) or load_callable(name)
    signature = inspect.signature(function)
    try:
        signature.bind(None, **arguments)  # None stands for the batch, which is the first argument.
    except TypeError as error:
        accepted = ", ".join(list(signature.parameters)[1:]) or "no arguments"
        raise UsageError(f"{key}_args does not fit {name}: {error}. It takes {accepted}.") from None
    if name in built_ins:
        _check_built_in_arguments(key, signature, arguments)
    return functools.update_wrapper(functools.partial(function, **arguments), function)


def _check_built_in_arguments(key: str, signature: inspect.Signature, arguments: Mapping[str, Any]) -> None:
    """Every argument of a built-in function is a switch or a number that is not negative."""
    for argument, value in arguments.items():
        if isinstance(signature.parameters[argument].default, bool):
            require(isinstance(value, bool), f"{key}_args.{argument} must be true or false.")
        else:
            require(type(value) in (int, float) and value >= 0, f"{key}_args.{argument} must be a number, 0 or more.")
            require(value or argument not in _DIVISORS, f"{key}_args.{argument} must be above 0.")
