"""The error that stops a whole batch."""

from intentkv_jax.errors import IntentKVError


class BatchError(IntentKVError):
    """The input, output or report file cannot be used."""
