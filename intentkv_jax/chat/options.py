"""What a request's `tools`, `tool_choice` and `response_format` ask of the reply."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from intentkv_jax.api.request import Request
from intentkv_jax.chat.values import describe, expect, expect_name, refuse, well_formed


@dataclass(frozen=True)
class Function:
    name: str
    parameters: Mapping[str, Any] | None
    strict: bool
    place: str
    """Where it stands in the request, for errors."""


@dataclass(frozen=True)
class ReplyOptions:
    functions: tuple[Function, ...]
    """Those that the reply may call."""
    must_call: bool
    single_call: bool
    schema: Mapping[str, Any] | None
    """Binds an answer that is not a call."""
    stops: tuple[str, ...]

    @property
    def binds_answer(self) -> bool:
        """The answer cannot be free text."""
        return self.must_call or self.schema is not None

    @property
    def constrained(self) -> bool:
        return self.binds_answer or any(function.strict for function in self.functions)


def read_options(request: Request) -> ReplyOptions:
    tools = expect(request.tools, list, "tools", optional=True) or ()
    if request.messages is None:
        for name in ("tools", "chat_template_kwargs"):
            if getattr(request, name):
                refuse(name, "needs messages: no template is applied to text or token_ids")
    functions = tuple(_function(tool, f"tools[{index}]") for index, tool in enumerate(tools))
    choice = request.tool_choice
    named = isinstance(choice, Mapping)
    if named:
        name = _function(choice, "tool_choice").name
        functions = tuple(function for function in functions if function.name == name)
        if not functions:
            refuse("tool_choice", f"names {describe(name)}, which is not in tools")
    elif choice not in ("auto", "none", "required"):
        refuse("tool_choice", f"must be 'auto', 'none', 'required' or a function, not {describe(choice)}")
    elif choice == "required" and not functions:
        refuse("tool_choice", "is 'required', but there are no tools")
    return ReplyOptions(
        functions=() if choice == "none" else functions,
        must_call=named or choice == "required",
        single_call=named or not request.parallel_tool_calls,
        schema=_schema(request.response_format),
        stops=request.stops,
    )


def _function(tool: Any, place: str) -> Function:
    if (kind := expect(tool, dict, place).get("type", "function")) != "function":
        refuse(f"{place}.type", f"must be 'function', not {describe(kind)}")
    place += ".function"
    function = expect(tool.get("function"), dict, place)
    expect(function.get("description"), str, f"{place}.description", optional=True)
    return Function(
        name=well_formed(expect_name(function.get("name"), f"{place}.name")),
        parameters=expect(function.get("parameters"), dict, f"{place}.parameters", optional=True),
        strict=bool(expect(function.get("strict"), bool, f"{place}.strict", optional=True)),
        place=place,
    )


def _schema(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    if response_format is None:
        return None
    match response_format.get("type"):
        case "text":
            return None
        case "json_object":
            return {"type": "object"}
        case "json_schema":
            wrapper = expect(response_format.get("json_schema"), dict, "response_format.json_schema")
            return expect(wrapper.get("schema"), dict, "response_format.json_schema.schema")
        case kind:
            refuse("response_format.type", f"must be text, json_object or json_schema, not {describe(kind)}")
