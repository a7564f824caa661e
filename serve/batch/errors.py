"""The error that stops a whole batch."""

from intentkv_jax.api.errors import IntentKVError


class BatchError(IntentKVError):
    """The input, the output, the report or the cluster cannot be used."""
