"""`Engine`, its thread, and the step that the thread repeats: plan, run, record."""

from intentkv_jax.engine.engine import Engine

__all__ = ["Engine"]
