"""A conversation as agents send it, rearranged where a template would refuse it, drop a part, or mislead."""

from collections import defaultdict, deque
from itertools import groupby, takewhile
from typing import Any

from intentkv_jax.chat.capabilities import Capabilities
from intentkv_jax.chat.inline_tools import inline_calls, inline_tool_list
from intentkv_jax.chat.messages import Message
from intentkv_jax.chat.reasoning import place_reasoning
from intentkv_jax.chat.tags import END_RESULT, RESULT

NO_RESULT = "(no result)"


def fit_history(
    messages: list[Message], tools: list[Any] | None, can: Capabilities, *, thinking: bool
) -> tuple[list[Message], list[Any] | None]:
    """The messages and tools to give to the template."""
    messages = _order_results(messages)
    if not can.parallel_calls:
        messages = _one_call_a_turn(messages)
    if not can.writes_calls:
        messages = inline_calls(messages, keep_argument_text=can.keeps_argument_text)
    if tools and not can.lists_tools:
        messages, tools = inline_tool_list(messages, tools, can.default_system), None
    if can.knows_reasoning:
        messages = [place_reasoning(message, can, thinking=thinking) for message in messages]
    if not can.later_system:
        messages = _system_first(messages, allowed=can.first_system)
    messages = _with_user(messages, can, bool(tools))
    return _alternating(messages) if can.roles_alternate else messages, tools


def _order_results(messages: list[Message]) -> list[Message]:
    """Templates show no ids, so a model pairs results with calls by their order."""
    ordered: list[Message] = []
    ids: list[str | None] = []
    earlier: set[str | None] = set()
    for from_model, group in groupby(messages, key=lambda message: message["role"] == "assistant"):
        run = list(group)
        if from_model:
            earlier.update(filter(None, ids))
            ids = [call.get("id") for message in run for call in message.get("tool_calls", ())]
        ordered += run if from_model else _in_call_order(run, ids, earlier)
    return ordered


def _in_call_order(run: list[Message], ids: list[str | None], earlier: set[str | None]) -> list[Message]:
    """A late result of an `earlier` turn's call stays where it is."""
    calls_by_id: dict[str | None, deque[int]] = defaultdict(deque)
    for number, call_id in enumerate(ids):
        calls_by_id[call_id].append(number)
    named = {at: message.get("tool_call_id") for at, message in enumerate(run) if message["role"] == "tool"}
    results = [at for at, call_id in named.items() if call_id in calls_by_id or call_id not in earlier]
    answered = {calls.popleft(): at for at in results if (calls := calls_by_id.get(named[at]))}
    if not answered:
        return run
    # A result whose id matches no call stands for the first call that has none.
    unmatched = deque(sorted(set(results) - set(answered.values())))
    ordered = []
    for number in range(max(answered) + 1):
        if number in answered or unmatched:
            ordered.append(run[answered[number] if number in answered else unmatched.popleft()])
        else:
            ordered.append({"role": "tool", "content": NO_RESULT, "tool_call_id": ids[number]})
    ordered += [run[at] for at in unmatched]
    # Other messages keep their places among the results.
    last_slot, placed = results[-1], dict(zip(results, ordered, strict=False))
    kept = [placed.get(at, message) for at, message in enumerate(run[: last_slot + 1])]
    return [*kept, *ordered[len(results) :], *run[last_slot + 1 :]]


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each further call becomes a turn of its own, after the result of the one before."""
    split: list[Message] = []
    waiting: deque[Message] = deque()
    for message in messages:
        if message["role"] == "assistant":
            split += waiting
            first, *others = message.get("tool_calls") or [None]
            waiting = deque({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
            message = message | {"tool_calls": [first]} if others else message
        elif message["role"] == "tool" and waiting and split[-1]["role"] != "assistant":
            split.append(waiting.popleft())
        split.append(message)
    return [*split, *waiting]


def _system_first(messages: list[Message], *, allowed: bool) -> list[Message]:
    """A later system message stays in its place, as a user's. Moving it up would change the cached prefix."""
    opening = list(takewhile(lambda message: message["role"] == "system", messages)) if allowed else []
    rest = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(opening) :]]
    return [_merged(opening), *rest] if opening else rest


def _with_user(messages: list[Message], can: Capabilities, has_tools: bool) -> list[Message]:
    first = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if can.user_comes_first or (has_tools and can.user_comes_first_with_tools):
        lacking = first == len(messages) or messages[first]["role"] != "user"
    else:
        lacking = False
    if lacking or (can.needs_user and not any(map(_is_query, messages))):
        return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]
    return messages


def _is_query(message: Message) -> bool:
    content = message["content"].strip()
    return message["role"] == "user" and not (content.startswith(RESULT) and content.endswith(END_RESULT))


def _alternating(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, key=lambda message: message["role"]):
        run = list(group)
        merged += run if role == "tool" or any("tool_calls" in message for message in run) else [_merged(run)]
    return merged


def _merged(run: list[Message]) -> Message:
    return run[0] | {"content": "\n\n".join(message["content"] for message in run if message["content"])}
