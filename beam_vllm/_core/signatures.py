"""Makes typed keywords visible to what looks at a running function, such as a notebook."""

import inspect
import typing
from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])


def shows_keywords(function: _Function) -> _Function:
    """Puts each keyword of a function's `**name: Unpack[...]` into its signature."""
    *own, rest = (signature := inspect.signature(function)).parameters.values()
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in typing.get_type_hints(typing.get_args(rest.annotation)[0]).items()
    ]
    # The last parameter stays, as such a function may take more than its type names.
    function.__signature__ = signature.replace(parameters=[*own, *keywords, rest])  # type: ignore[attr-defined]
    return function
