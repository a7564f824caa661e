"""A line that is a bare chat request. Its other keys may be a data set's labels, or options that must not be lost."""

from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from serve.api import CHAT_FIELDS
from serve.api.fields import Fields

OPTIONS = CHAT_FIELDS - {"metadata", "user", "model"}
"""The chat fields, less those that a line commonly has as labels."""
# What Anthropic, the Responses API, Gemini, Bedrock, Ollama, transformers, vLLM and SGLang call their options.
_FOREIGN_OPTIONS = (
    *("system", "extra_body", "max_output_tokens", "max_new_tokens", "max_tokens_to_sample", "max_gen_len"),
    *("num_predict", "min_new_tokens", "stop_sequences", "stop_strings", "do_sample", "num_beams", "typical_p"),
    *("num_return_sequences", "repeat_penalty", "no_repeat_ngram_size", "random_seed", "enable_thinking"),
    *("thinking_budget", "generation_config", "generation_kwargs", "sampling_params", "inference_config"),
    *("output_config", "tool_config", "json_schema", "previous_response_id", "max_tool_calls"),
)
# Options as an object or a switch. As text or a list, they are a data set's own.
_FOREIGN_OBJECTS = ("reasoning", "thinking", "think", "text", "format", "options", "params", "parameters")
# Part of the prompt, unless a message already holds the same text.
_FOREIGN_PROMPTS = ("prompt", "input", "instructions", "system_prompt", "system_message", "system_instruction")
MISSPELLING_RATIO = 0.9


def bare_body(record: dict[str, Any]) -> dict[str, Any]:
    """The chat body that the line asks for. Any key that is not in it, nor `system` or `extra_body`, is a label."""
    fields = Fields(record)
    system, extra = fields.take("system", str, list), fields.take("extra_body", dict, default={})
    body = {name: value for name, value in record.items() if name in CHAT_FIELDS} | extra  # As OpenAI's client does.
    if system and isinstance(body["messages"], list):
        first = {"role": "system", "content": system}
        if body["messages"][:1] != [first]:
            body["messages"] = [first, *body["messages"]]
    for name in labels(record):
        if is_option(name, record[name], body["messages"]):
            problem = "looks like an option, and is none here: use the chat API's name, or move it into metadata"
            raise fields.error(name, problem, code="unsupported_parameter")
    return body


def labels(record: dict[str, Any]) -> list[str]:
    return sorted(record.keys() - CHAT_FIELDS - {"custom_id", "id", "system", "extra_body"})


def is_option(name: str, value: Any, messages: Any) -> bool:
    """Whether the key, though it is no chat field, was meant to change the request."""
    if value is None or value in ("", [], {}):
        return False
    if name in _FOREIGN_OBJECTS:
        return isinstance(value, dict | bool)
    if name in _FOREIGN_PROMPTS:
        return not _repeats(value, messages)
    return _resembles_option(name[:64])


def _repeats(value: Any, messages: Any) -> bool:
    if not isinstance(messages, list):
        return False
    if isinstance(value, list):
        return value == messages[: len(value)]
    texts = (message.get("content") for message in messages if isinstance(message, dict))
    return isinstance(value, str) and any(isinstance(text, str) and value in text for text in texts)


@lru_cache(maxsize=4096)
def _resembles_option(name: str) -> bool:
    known = [option.replace("_", "") for option in (*OPTIONS - {"messages"}, *_FOREIGN_OPTIONS)]
    return bool(get_close_matches(name.lower().replace("_", "").replace("-", ""), known, 1, MISSPELLING_RATIO))
