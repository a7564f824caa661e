"""SWE-agent's .traj files, whose `history` holds what the model was sent, and mini-swe-agent's .traj.json."""

from intentkv_jax.chat.values import expect
from train.traces.values import Object, objects


def is_trajectory(record: Object) -> bool:
    """Other formats have a `history` of pairs of texts, or a count of `attempts`."""
    history = record.get("history")
    if not isinstance(history, list):
        return record.keys() == {"attempts"}
    return "trajectory" in record or any(isinstance(entry, dict) for entry in history)


def messages(record: Object) -> list[Object]:
    """A run with retries has a `history` only once it has chosen its best attempt. Until then the last one counts."""
    history = record.get("history")
    if history is None:
        attempts = [attempt for _, attempt in objects(record.get("attempts") or [], "attempts")]
        history = attempts[-1].get("history") if attempts else []
    entries = list(objects(history, "history"))
    agent = entries[0][1].get("agent") if entries else None
    # Each agent is sent only its own entries.
    return [_message(entry, place) for place, entry in entries if entry.get("agent", agent) == agent]


def is_mini(record: Object) -> bool:
    return str(record.get("trajectory_format")).startswith("mini-swe-agent")


def mini_messages(record: Object) -> list[Object]:
    """They are OpenAI's, but for a last one that says how the run ended."""
    return [message for _, message in objects(record.get("messages"), "messages") if message.get("role") != "exit"]


def _message(entry: Object, place: str) -> Object:
    message: Object = {key: entry.get(key) for key in ("role", "content", "tool_calls", "reasoning_content")}
    if ids := expect(entry.get("tool_call_ids"), list, f"{place}.tool_call_ids", optional=True):
        message["tool_call_id"] = ids[0]
    blocks = objects(entry.get("thinking_blocks") or [], f"{place}.thinking_blocks")
    if thought := "".join(expect(block.get("thinking", ""), str, f"{at}.thinking") for at, block in blocks):
        message["reasoning_content"] = thought
    return message
