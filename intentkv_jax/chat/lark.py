"""Writing a grammar in llguidance's Lark syntax."""

import json
import re
from collections.abc import Mapping
from itertools import count
from typing import Any

from intentkv_jax.chat.options import Function
from intentkv_jax.chat.values import Copier, refuse

ANYTHING = "/(?s:.*)/"
ANY_BYTES = r"(~/[^\s\S]/)"
"""For use under a negation. The lexer sees at once that nothing lies outside this, and searches for what lies
outside `ANYTHING`, which exhausts it beside a `maxLength` of 100."""

# Spaced as templates print JSON, so that a reply renders back to the same tokens. With free whitespace a
# model can also pad for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"additionalProperties": False}

MAX_REFERENCE_DEPTH = 1024
"""llguidance follows `$ref` by recursion, and from about 2,000 levels overflows the stack, which ends the process."""


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    """With JSON Schema's meaning of `\\d` and `\\w`."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def containing(text: str) -> str:
    return f"({ANY_BYTES} {literal(text)} {ANY_BYTES})"


def check_grammar(source: str, place: str) -> None:
    from llguidance import LLMatcher

    if problem := LLMatcher.validate_grammar(source):
        refuse(place, f"has a schema that cannot be enforced: {summary(problem)}")


def summary(error: str) -> str:
    """llguidance follows its first line with a dump of the grammar."""
    return error.partition("\n")[0][:300].rstrip(".")


class Lark:
    """Collects the definitions of one grammar. Its methods return an expression for use in other rules."""

    def __init__(self, added_ids: Mapping[str, int]) -> None:
        self.added_ids = added_ids
        self._lines: list[str] = []
        self._numbers = count()
        self._terminals: dict[str, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def name(self) -> str:
        return f"rule{next(self._numbers)}"

    def define(self, head: str, *alternatives: str) -> None:
        self._lines.append(f"{head}: " + "\n  | ".join(alternatives))

    def rule(self, *alternatives: str) -> str:
        self.define(name := self.name(), *alternatives)
        return name

    def terminal(self, expression: str) -> str:
        if expression not in self._terminals:
            self._terminals[expression] = self.name().upper()
            self.define(self._terminals[expression], expression)
        return self._terminals[expression]

    def text_through(self, end: str) -> str:
        """Any text, up to and including the first `end` that is spelled out."""
        self.define(f"{(name := self.name())}[lazy]", regex(f"(?s:.*){re.escape(end)}"))
        return name

    def tag(self, text: str) -> str:
        """llguidance never matches an added token as text, so one is named by its id."""
        return f"<[{self.added_ids[text]}]>" if text in self.added_ids else literal(text)

    def json(self, schema: Mapping[str, Any], *, lenient: bool) -> str:
        """A lenient rule skips keywords that llguidance cannot enforce; a strict one fails to compile."""
        return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE | {"lenient": lenient}})

    def arguments(self, function: Function) -> str:
        """The function's arguments as a JSON object."""
        return self.json(_parameters(function), lenient=not function.strict)

    def checked_schema(self, function: Function) -> dict[str, Any]:
        """For a format that writes its own rules, so that it refuses the schemas that the others do."""
        check_grammar(f"start: {self.arguments(function)}", f"{function.place}.parameters")
        return _parameters(function)


def bounded(schema: Mapping[str, Any], place: str) -> dict[str, Any]:
    """A plain copy of a schema that is safe to give to llguidance."""
    copy = Copier().copy(schema, place)
    if _reference_depth(copy) > MAX_REFERENCE_DEPTH:
        refuse(place, f"has a schema whose $refs, followed one after another, pass {MAX_REFERENCE_DEPTH:,} levels")
    return copy


def _parameters(function: Function) -> dict[str, Any]:
    place = f"{function.place}.parameters"
    schema = {"type": "object"} | bounded(function.parameters or _NO_PARAMETERS, place)
    if schema["type"] != "object":
        refuse(f"{place}.type", "must be 'object'")
    return schema


def _reference_depth(schema: dict[str, Any]) -> int:
    """A bound on how deep following references can lead: each is followed once, at worst from its deepest use."""
    deepest: dict[tuple[int, str], int] = {}

    def visit(value: Any, depth: int, base: int) -> None:
        if isinstance(value, dict):
            # Under another id, the same reference names another schema.
            if any(isinstance(value.get(name), str) for name in ("$id", "id")):
                base = id(value)
            if isinstance(target := value.get("$ref"), str):
                deepest[base, target] = max(depth, deepest.get((base, target), 0))
            value = list(value.values())
        if isinstance(value, list):
            for item in value:
                visit(item, depth + 1, base)

    visit(schema, 1, 0)
    return sum(deepest.values())
