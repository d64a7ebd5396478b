"""Gives a function that takes `**options: Unpack[...]` real, visible keywords.

Type checkers and editors read them from the TypedDict. For `help`, `inspect.signature` and
`jax.jit`'s `static_argnames`, they become parameters of the function's signature.
"""

import functools
import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


def _parameters(keywords: Any) -> list[inspect.Parameter]:
    """Each entry of the TypedDict is `Annotated[its type, its default]`."""
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, hint in typing.get_type_hints(keywords, include_extras=True).items()
        for kind, default in [typing.get_args(hint)]
    ]


def defaults_of(keywords: Any) -> dict[str, Any]:
    return {parameter.name: parameter.default for parameter in _parameters(keywords)}


def with_keywords(function: Function) -> Function:
    """Also refuses any keyword that is not in the signature, as Python would."""
    signature = inspect.signature(function)
    *named, options = signature.parameters.values()
    (keywords,) = typing.get_args(options.annotation)
    signature = signature.replace(parameters=[*named, *_parameters(keywords)])

    @functools.wraps(function)
    def checked(*arguments: Any, **given: Any) -> Any:
        if unknown := given.keys() - signature.parameters.keys():
            raise TypeError(
                f"{function.__name__}() got an unexpected keyword argument {min(unknown)!r}"
            )
        return function(*arguments, **given)

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return cast(Function, checked)
