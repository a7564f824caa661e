"""The call formats. A model's is the one in which its template writes a call."""

from intentkv_jax.chat.calls.base import CallFormat
from intentkv_jax.chat.calls.llama_json import LlamaJson
from intentkv_jax.chat.calls.qwen_json import QwenJson
from intentkv_jax.chat.calls.qwen_xml import QwenXml

DEFAULT_FORMAT = QwenJson()
"""For a template that writes no calls, or writes them in a format that is not here."""

FORMATS: tuple[CallFormat, ...] = (DEFAULT_FORMAT, QwenXml(), LlamaJson())
