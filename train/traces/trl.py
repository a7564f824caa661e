"""TRL's data sets that split a conversation into a prompt and what follows it."""

from train.traces.values import Object, objects

_ENDINGS = ("completion", "chosen")


def is_example(record: Object) -> bool:
    """A prompt of plain text with nothing after it is no conversation."""
    if isinstance(record.get("prompt"), str):
        return any(record.get(key) is not None for key in _ENDINGS)
    return any(isinstance(record.get(key), list) for key in ("prompt", "chosen"))


def messages(record: Object) -> list[Object]:
    ending = next((key for key in _ENDINGS if record.get(key) is not None), "completion")
    prompt, rest = _part(record, "prompt", "user"), _part(record, ending, "assistant")
    # A preference's `chosen` may be the whole conversation, with or without a prompt beside it.
    is_whole = ending == "chosen" and rest and rest[0].get("role") in ("system", "user")
    return rest if is_whole else prompt + rest


def _part(record: Object, key: str, role: str) -> list[Object]:
    if isinstance(given := record.get(key), str):
        return [{"role": role, "content": given}]
    return [{"reasoning": each.get("thinking")} | each for _, each in objects([] if given is None else given, key)]
