import json
from itertools import permutations

import pytest

from intentkv_jax.api.errors import RequestError
from tests.chat.helpers import HELLO, admits, build, calling, made, strict, tool

STRING, INTEGER, NULL = ({"type": kind} for kind in ("string", "integer", "null"))


@pytest.fixture
def xml(models):
    return models("xml-calls")


def call(*pairs, **values):
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in (*pairs, *values.items()))
    return f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"


def function(**parameters):
    return strict({"function": {"name": "f", "parameters": parameters}})


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *((STRING, text, text) for text in ("007", "12", "true", "null", '{"a": 1}', '"a"', "", "\n\n    a\n\t\n")),
        (STRING, "a</parameter>b</function>\n</tool_call>c", "a</parameter>b</function>\n</tool_call>c"),
        (INTEGER, " 12 ", 12),
        (INTEGER, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": "object"}, '{"a": [1]}', {"a": [1]}),
        ({"type": "array"}, '[{"old": "a\nb"}]', [{"old": "a\nb"}]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"oneOf": [STRING, {"type": "array"}]}, "[1]", [1]),
        ({"allOf": [{"$ref": "#/$defs/zip"}]}, "90210", "90210"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({}, "007", "007"),
        ({}, "7", 7),
        ({"$ref": "#/properties/a"}, "7", 7),
        ({"type": {}, "anyOf": 3, "enum": 3}, "x", "x"),
    ],
)
def test_a_value_takes_its_type_from_the_schema(xml, schema, text, value):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": schema}, "$defs": {"zip": STRING}}}}]
    ((_, arguments),) = made(xml.read(call(a=text), tools=tools))
    assert json.dumps(arguments) == json.dumps({"a": value})


@pytest.mark.parametrize(
    "script",
    [
        "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>\n</tool_call>",
        "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>",
        "<tool_call>\n<function=f>\n<parameter=a>\nx\n</function>\n</tool_call>",
        "<tool_call><function=f><parameter=a>x</parameter></tool_call>",
    ],
)
def test_a_whole_call_may_lack_a_tag(xml, script):
    reply = xml.read(f"Sure.\n\n{script}", tools=[tool("f", a=STRING)])
    assert (reply.content, made(reply)) == ("Sure.", [("f", {"a": "x"})])


def test_a_strict_call_without_its_outer_tag_is_bound_too(xml):
    tools = [strict(tool("f", a=INTEGER))]
    assert admits(xml, call(a=1).removeprefix("<tool_call>\n"), tools=tools)
    assert not admits(xml, call(a="x").removeprefix("<tool_call>\n"), tools=tools)


def test_values_render_back_in_the_models_spelling(xml):
    script = call(a="1.50", b='{"x":[1,2]}')
    reply = xml.read(script, tools=[tool("f")])
    assert script in xml.prompt(messages=[*HELLO, reply.message])
    assert call(b='{"x": [1, 2]}') in xml.prompt(messages=[*HELLO, calling('{"b":{"x":[1,2]}}', "f")])


def test_arguments_come_in_any_order_and_once(xml):
    tools = [function(properties={"a": STRING, "b": INTEGER, "c": NULL}, required=["b"], additionalProperties=False)]
    pairs = [("a", "x"), ("b", 1), ("c", "None")]
    for chosen in (each for count in range(4) for each in permutations(pairs, count)):
        assert admits(xml, call(*chosen), tools=tools) == (pairs[1] in chosen)
    assert not admits(xml, call(*pairs, pairs[0]), tools=tools)


def test_a_function_may_have_more_arguments_than_a_rule_can_track(xml):
    values = {f"a{number}": number for number in range(70)}
    tools = [strict(tool("f", **dict.fromkeys(values, INTEGER)))]
    assert admits(xml, call(**values), tools=tools)
    assert not admits(xml, call(*list(values.items())[:-1]), tools=tools)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "pattern": r"\d\d"}, "a12\nb", "a1b"),
        ({"type": "string", "pattern": "^a/"}, "a/b", "ba/"),
        ({"type": "string", "pattern": "^a$|^b$"}, "b", "ab"),
        ({"type": "string", "maxLength": 100_000}, "  a\n\n", "a</parameter>"),
        ({"type": "string", "minLength": 3, "maxLength": 200}, "a<\n", "ab"),
        ({"type": "string", "minLength": 3, "maxLength": 200}, "東" * 200, "a" * 201),
        ({"type": "string", "minLength": 20}, "a" * 20, "a\n</parameter>\n<parameter=a>\nb"),
        ({"type": "string", "pattern": "b", "maxLength": 500}, "a<b", "a</parameter><parameter=a>b"),
        ({"type": "string", "pattern": "^.{1,300}$"}, "a<b", ""),
        ({"type": "string", "format": "email", "maxLength": 254}, "a@example.org", "a"),
        ({"type": "string", "format": "date-time"}, "2031-01-31T23:59:00.5+01:00", "2031-04-31T23:59:00Z"),
        ({"type": "string", "format": "duration"}, "P1DT2H", "P"),
        ({"type": "string", "format": "email"}, "a.b+c@example.org", "a@@b"),
        ({"type": "string", "format": "ipv4"}, "192.0.2.255", "192.0.2.256"),
        ({"type": "string", "format": "ipv6"}, "2001:db8::1", "2001::db8::1"),
        ({"type": "string", "format": "uri"}, "https://example.org/a?b=%20", "a b"),
        ({"type": "string", "format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123e4567"),
        ({"anyOf": [STRING, {"type": "array", "items": INTEGER}]}, "[1]", '["a"]'),
        ({"anyOf": [{"const": "auto"}, {"type": "integer", "minimum": 1}]}, "12", "0"),
        ({"type": "array", "items": {"$ref": "#"}}, '[{"a": []}]', '[{"a": 1}]'),
    ],
)
def test_a_bare_value_is_held_to_its_schema(xml, schema, good, bad):
    tools = [strict(tool("f", a=schema))]
    assert admits(xml, call(a=good), tools=tools)
    assert not admits(xml, call(a=bad), tools=tools)


def test_alternative_sets_of_parameters(xml):
    tools = [function(anyOf=[tool("", **{key: INTEGER})["function"]["parameters"] for key in "ab"])]
    assert [admits(xml, call(**dict.fromkeys(keys, 1)), tools=tools) for keys in ("a", "b", "ab")] == [
        True,
        True,
        False,
    ]


def test_a_keyword_over_all_the_parameters_is_refused_if_strict(xml):
    with pytest.raises(RequestError, match=r"^tools\[0\].function.parameters.*minProperties"):
        build(xml, tools=[function(minProperties=1)])


def test_a_mention_of_a_tag_does_not_hide_the_call_that_follows(xml):
    reply = xml.read(f"I will use <function=f> now.\n\n{call(a='x')}", tools=[function()])
    assert made(reply) == [("f", {"a": "x"})]
    assert reply.content.rstrip() == "I will use <function=f> now."


def test_a_value_that_is_not_closed_ends_only_at_a_required_parameter(xml):
    script = call(a="x\n<parameter=b>\n2")
    for required, arguments in [(["b"], {"a": "x", "b": 2}), ([], {"a": "x\n<parameter=b>\n2"})]:
        assert made(xml.read(script, tools=[function(required=required)])) == [("f", arguments)]
