"""The smaller weights of one plan share huge pages."""

import mmap
import weakref

import numpy as np
import pytest

from tilewright.runtime import memory
from tilewright.runtime.headroom import Headroom
from tilewright.runtime.memory import CACHE_LINE, HUGE_PAGE, WeightPages
from tilewright.support.internals import address_of


def test_blocks_are_aligned_and_do_not_overlap():
    pages = WeightPages()
    sizes = [0, 1, 700_001, HUGE_PAGE - 1, 0, 63, HUGE_PAGE + 5, 1_500_000] * 4
    blocks = [pages.allocate(size) for size in sizes]
    for number, block in enumerate(blocks):
        block[...] = number
    assert [block.size for block in blocks] == sizes
    assert all(np.all(block == number) for number, block in enumerate(blocks))
    assert all(address_of(block) % CACHE_LINE == 0 for block in blocks if block.size)


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="this system has no huge pages to ask for")
def test_only_a_large_plan_shares_pages_and_they_go_with_its_last_weights():
    pages = WeightPages()
    first, *_, before_last, last = [pages.allocate(HUGE_PAGE // 8) for _ in range(10)]
    assert first.base.size < HUGE_PAGE
    assert address_of(last) == address_of(before_last) + before_last.size
    shared = weakref.ref(last.base)
    del pages, before_last
    assert shared() is not None
    del last
    assert shared() is None


@pytest.mark.skipif(not hasattr(mmap, "MADV_HUGEPAGE"), reason="this system has no huge pages to ask for")
def test_pages_that_finished_plans_left_unused_do_not_count_as_needed(monkeypatch):
    monkeypatch.setattr(memory, "_granted", memory._GrantedBlocks())
    monkeypatch.setattr(memory, "headroom", lambda: Headroom(8 * HUGE_PAGE, "in this test"))
    kept = []
    for _ in range(12):
        pages = WeightPages()
        kept += [pages.allocate(HUGE_PAGE // 4) for _ in range(5)]
    assert len(kept) == 60
