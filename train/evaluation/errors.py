"""The error of an evaluation that cannot run."""

from intentkv_jax.api.errors import IntentKVError


class EvaluationError(IntentKVError):
    """The traces, the reference or an output cannot be used."""
