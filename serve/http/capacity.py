"""Limits on what all requests under way may hold together."""

import contextlib
from collections.abc import Callable, Iterator

from intentkv_jax.api.errors import RequestError


class Capacity:
    """Not thread-safe: it belongs to the event loop."""

    def __init__(self, limit: int, unit: str) -> None:
        self.used = 0
        self._limit, self._unit = limit, unit

    @contextlib.contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes more for one request, or refuses. All is given back on the way out."""
        held = 0

        def take(amount: int) -> None:
            nonlocal held
            # A request that is alone always fits, or its client would be told to retry for ever.
            if amount and self.used + amount > self._limit and self.used > held:
                raise RequestError(
                    f"The server is at its limit of {self._limit:,} {self._unit} under way. Try again shortly.",
                    code="queue_full",
                )
            held += amount
            self.used += amount

        try:
            yield take
        finally:
            self.used -= held
