"""The policy that the settings name."""

from pathlib import Path

from intentkv_jax.api.settings import Settings
from intentkv_jax.calibration.default_head import default_head
from intentkv_jax.chat import Chat
from intentkv_jax.model import Decoder
from intentkv_jax.policies.base import Policy
from intentkv_jax.policies.full import Full
from intentkv_jax.policies.h2o import H2O
from intentkv_jax.policies.intentkv import IntentKV
from intentkv_jax.policies.paper import Paper
from intentkv_jax.policies.paper_rule import PaperRule
from intentkv_jax.policies.retention_head import load_head
from intentkv_jax.policies.snapkv import SnapKV
from intentkv_jax.policies.streaming import Streaming
from pallas_kernels import Backend

_PLAIN = {policy.name: policy for policy in (PaperRule(), Streaming(), SnapKV(), H2O(), Full())}
_LEARNED: dict[str, type[IntentKV | Paper]] = {IntentKV.name: IntentKV, Paper.name: Paper}


def choose_policy(settings: Settings, decoder: Decoder, chat: Chat, backend: Backend) -> Policy:
    if settings.policy in _PLAIN:
        return _PLAIN[settings.policy]
    if settings.head is None:
        head = default_head(decoder, chat, backend)
    else:
        head = load_head(Path(settings.head).expanduser(), settings.policy, decoder)
    return _LEARNED[settings.policy](head, settings.ablated)
