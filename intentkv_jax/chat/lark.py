"""The shape that a reply must have, in llguidance's Lark syntax."""

import json
from collections.abc import Mapping
from typing import Any

from intentkv_jax.chat.options import Function, ReplyOptions
from intentkv_jax.chat.splitter import Thinking
from intentkv_jax.chat.tags import CALL, END_CALL, END_THINK, THINK
from intentkv_jax.chat.values import Copier, refuse

# Spaced as templates print JSON, so that a reply renders back to the same tokens. With free whitespace a
# model can also pad for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"additionalProperties": False}

MAX_REFERENCE_DEPTH = 1024
"""llguidance follows `$ref` by recursion, and from about 2,000 levels overflows the stack, which ends the process."""


def json_rules(options: ReplyOptions) -> dict[str, str]:
    """A rule for each schema that binds the reply, by the schema's place in the request."""
    copier = Copier()
    rules = {}
    for function in options.functions:
        place = _place(function)
        schema = {"type": "object"} | copier.copy(function.parameters or _NO_PARAMETERS, place)
        if schema["type"] != "object":
            refuse(f"{place}.type", "must be 'object'")
        rules[place] = _json_rule(schema, place, lenient=not function.strict)
    if options.schema is not None:
        schema = copier.copy(options.schema, "response_format.json_schema.schema")
        rules["response_format"] = _json_rule(schema, "response_format", lenient=False)
    return rules


def reply_grammar(
    options: ReplyOptions, rules: Mapping[str, str], thinking: Thinking, added_ids: Mapping[str, int]
) -> str:
    def tag(text: str) -> str:
        return f"<[{added_ids[text]}]>" if text in added_ids else json.dumps(text)

    lines = []
    answers = [] if options.must_call else [rules["response_format"]]
    if options.functions:
        answers.append("call" if options.single_call else 'call ("\\n" call)*')
        bodies = " | ".join(f"{_head(function)} {rules[_place(function)]}" for function in options.functions)
        lines.append(f'call: {tag(CALL)} ({bodies}) "}}\\n" {tag(END_CALL)}')
    lines.append(f"answer: {' | '.join(answers)}")
    if thinking is Thinking.OFF:
        return "\n".join(["start: answer", *lines])

    closing = END_THINK.replace("/", r"\/")
    if END_THINK in added_ids:
        # The reader would take a spelled-out tag for the end of the reasoning, so only the token is allowed.
        lines.append(f"TEXT: /(?s:.*)/ & ~/(?s:.*){closing}(?s:.*)/")
        # llguidance never matches an added token as text, and a model may draft calls while it thinks.
        drafts = [tag(text) for text in (CALL, END_CALL) if text in added_ids]
        thought = f"TEXT (({' | '.join(drafts)}) TEXT)*" if drafts else "TEXT"
        lines.append(f"thought: {thought} {tag(END_THINK)}")
    else:
        lines.append(f"thought[lazy]: /(?s:.*){closing}/")
    reasoning = 'thought "\\n\\n"' if thinking is Thinking.OPEN else f'({tag(THINK)} thought "\\n\\n")?'
    return "\n".join([f"start: {reasoning} answer", *lines])


def _place(function: Function) -> str:
    return f"{function.place}.parameters"


def _head(function: Function) -> str:
    name = json.dumps(function.name, ensure_ascii=False)
    return json.dumps(f'\n{{"name": {name}, "arguments": ', ensure_ascii=False)


def _json_rule(schema: dict[str, Any], place: str, *, lenient: bool) -> str:
    """A lenient rule skips keywords that llguidance cannot enforce; a strict one fails to compile."""
    if _reference_depth(schema) > MAX_REFERENCE_DEPTH:
        refuse(place, f"has a schema whose $refs, followed one after another, pass {MAX_REFERENCE_DEPTH:,} levels")
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | {"lenient": lenient}})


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
