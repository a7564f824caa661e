"""The fixed sizes that the scheduler plans within and the device compiles for."""

from dataclasses import dataclass

MAX_OBSERVED_CHUNKS = 8
"""The most chunks in one step that return a sum for the policy's statistic."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    heads: int
    """KV heads, through all layers."""
    page_size: int
    page_bytes: int
    pool_pages: int
    """Not counting the sentinel."""
    max_model_len: int
    max_sequences: int
    step_sizes: tuple[int, ...]
    """The token counts that a step is padded to, ascending."""
    mixed_step: int
    """The smallest step worth running while there is prefill to do: below it, reading the weights costs more
    than multiplying by them."""

    def columns(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    @property
    def max_columns(self) -> int:
        return self.columns(self.max_model_len)

    @property
    def table_width(self) -> int:
        """The most live pages in one head."""
        return min(self.max_columns, self.pool_pages)


def fit(sizes: tuple[int, ...], needed: int) -> int:
    """The smallest of `sizes` that holds `needed`, or else the largest."""
    return next((size for size in sizes if size >= needed), sizes[-1])
