"""The type checker of jaxtyping's import hook."""

from typing import TypeAliasType, get_args

from beartype import beartype
from jaxtyping import AbstractArray


def has_shape(hint):
    if isinstance(hint, TypeAliasType):
        return has_shape(hint.__value__)
    return (isinstance(hint, type) and issubclass(hint, AbstractArray)) or any(map(has_shape, get_args(hint)))


def check(function):
    """The other annotations are left to mypy."""
    function.__annotations__ = {name: hint for name, hint in function.__annotations__.items() if has_shape(hint)}
    return beartype(function) if function.__annotations__ else function
