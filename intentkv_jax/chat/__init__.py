"""Messages to prompt tokens, and sampled tokens back to text, reasoning and tool calls."""

from intentkv_jax.chat.chat import Chat
from intentkv_jax.chat.grammar import Grammar
from intentkv_jax.chat.reader import ReplyReader
from intentkv_jax.chat.template import FIXED_DATE

__all__ = ["FIXED_DATE", "Chat", "Grammar", "ReplyReader"]
