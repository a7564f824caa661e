"""Reference counts and the free lists of the pool's pages."""

import numpy as np
from jaxtyping import Int

from intentkv_jax.cache.slot_map import Pages, SlotMap


class PageAllocator:
    """A page is free exactly when no slot map that is held has it. No sentinel is ever handed out.

    The slot maps of one session share most of their arrays. So holders are counted by array, and a page's count is
    the number of held arrays that name it: holding a map again touches no page.
    """

    def __init__(self, pages: int, placement: Int[np.ndarray, "devices own_heads"]) -> None:
        devices, own = len(placement), pages // len(placement)
        self._own_heads, self._stride = placement.shape[1], own + 1
        self._by_head = np.argsort(placement, axis=None)
        self._holders: dict[int, int] = {}
        # One less than a held page's count, so that handing a page out need not write here.
        self._sharers = np.zeros(pages + devices, np.int32)
        self._stacks = np.arange(pages + devices, dtype=np.int32).reshape(devices, -1)[:, :0:-1].copy()
        self._free = [own] * devices

    @property
    def free(self) -> int:
        return sum(self._free)

    @property
    def free_columns(self) -> int:
        """How many more pages every head can have. The fullest device decides."""
        return min(self._free) // self._own_heads

    def allocate(self, columns: int) -> tuple[Pages, ...]:
        """Columns of one page for each head, on that head's device. The caller holds them."""
        if columns > self.free_columns:
            raise MemoryError(f"{columns} pages a head were asked for, and {self.free_columns} are free.")
        count = columns * self._own_heads
        self._free = [free - count for free in self._free]
        parts = [self._stacks[device, at : at + count].reshape(columns, -1) for device, at in enumerate(self._free)]
        pages = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
        held = tuple([pages[column].take(self._by_head) for column in range(columns)])
        self._holders.update(dict.fromkeys(map(id, held), 1))
        return held

    def retain(self, slots: SlotMap) -> None:
        for array in slots.arrays:
            count = self._holders.get(id(array), 0)
            self._holders[id(array)] = count + 1
            if not count:
                np.add.at(self._sharers, array, np.int32(1))

    def release(self, slots: SlotMap) -> None:
        unheld = []
        for array in slots.arrays:
            if count := self._holders.pop(id(array)) - 1:
                self._holders[id(array)] = count
            else:
                unheld.append(array)
        if not unheld:
            return
        pages = np.concatenate(unheld)
        shared = self._sharers.take(pages) > 0
        np.subtract.at(self._sharers, pages.compress(shared), np.int32(1))
        freed = pages.compress(~shared)
        for device, start in enumerate(self._free):
            own = freed if len(self._free) == 1 else freed.compress(freed // self._stride == device)
            self._free[device] += len(own)
            self._stacks[device, start : start + len(own)] = own

    def free_pages(self) -> Pages:
        return np.concatenate([stack[:free] for stack, free in zip(self._stacks, self._free, strict=True)])
