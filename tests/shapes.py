"""Checks the annotations of arrays at each call, through jaxtyping's import hook. The others are left to mypy."""

from typing import TypeAliasType, get_args

import jaxtyping
from beartype import beartype

jaxtyped = jaxtyping.jaxtyped


def has_shape(hint):
    if isinstance(hint, TypeAliasType):
        return has_shape(hint.__value__)
    is_array = isinstance(hint, type) and issubclass(hint, jaxtyping.AbstractArray)
    return is_array or any(map(has_shape, get_args(hint)))


def check(function):
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if has_shape(hint)}
    return beartype(function) if function.__annotations__ else function


def install(packages):
    def only_with_shapes(typechecker):
        """The hook would wrap every function, which slows the scheduler's small ones several times over."""
        wrap = jaxtyped(typechecker=typechecker)
        return lambda target: wrap(target) if any(map(has_shape, target.__annotations__.values())) else target

    jaxtyping.jaxtyped = only_with_shapes
    jaxtyping.install_import_hook(packages, f"{__name__}.check")
