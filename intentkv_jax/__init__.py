"""IntentKV: an inference engine for long agent sessions."""

from typing import TYPE_CHECKING, Any

from intentkv_jax.api.errors import EngineStoppedError, IntentKVError, ModelError, RequestError, SettingsError
from intentkv_jax.api.reply import Delta, Logprob, Reply, ToolCall, Usage
from intentkv_jax.api.request import Request
from intentkv_jax.api.settings import Settings
from intentkv_jax.api.stats import Stats

if TYPE_CHECKING:
    from intentkv_jax.engine import Engine

__all__ = [
    "Delta",
    "Engine",
    "EngineStoppedError",
    "IntentKVError",
    "Logprob",
    "ModelError",
    "Reply",
    "Request",
    "RequestError",
    "Settings",
    "SettingsError",
    "Stats",
    "ToolCall",
    "Usage",
]


def __getattr__(name: str) -> Any:
    """`Engine` imports jax, which takes seconds, so it is imported on first use."""
    if name != "Engine":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from intentkv_jax.engine import Engine

    return Engine
