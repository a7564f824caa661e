"""Reference counts and the free list of the pool's pages."""

import numpy as np
from jaxtyping import Int

from pallas_kernels import SENTINEL

type Pages = Int[np.ndarray, " n"]


class PageAllocator:
    """A page is free exactly when nothing refers to it. The sentinel is never handed out.

    One call names each page at most once, as a slot map does.
    """

    def __init__(self, pages: int) -> None:
        self.capacity = pages
        self.free = pages
        self.references = np.zeros(pages + 1, np.int32)
        self._stack = np.arange(pages, SENTINEL, -1, dtype=np.int32)

    def allocate(self, count: int) -> Pages:
        if count > self.free:
            raise MemoryError(f"{count} pages were asked for, and {self.free} are free.")
        self.free -= count
        pages = self._stack[self.free : self.free + count].copy()
        self.references[pages] = 1
        return pages

    def retain(self, pages: Pages) -> None:
        np.add.at(self.references, pages, np.int32(1))

    def release(self, pages: Pages) -> None:
        np.subtract.at(self.references, pages, np.int32(1))
        freed = pages[self.references.take(pages) == 0]
        self._stack[self.free : self.free + len(freed)] = freed
        self.free += len(freed)

    def free_pages(self) -> Pages:
        return self._stack[: self.free]
