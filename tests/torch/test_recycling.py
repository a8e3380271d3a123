"""Saved tensors take the memory of earlier ones that have died, and never that of a live one."""

import weakref

from tests.torch.checks import torch
from tilewright.torch import recycling
from tilewright.torch.tensors import Layout


def test_memory_is_used_again_only_after_its_last_view_has_gone():
    recycler, layout = recycling.Recycler(), Layout((512, 128), (1, 512))
    first = recycler.empty(layout)
    address, view = first.data_ptr(), first.detach()[3:]
    assert (first.shape, first.stride(), first.dtype) == (*layout, torch.float32)
    del first
    second = recycler.empty(layout)
    assert second.data_ptr() != address
    del view
    assert recycler.empty(layout).data_ptr() == address


def test_new_sizes_replace_old_ones(monkeypatch):
    blocks, allocate = [], recycling.allocate_lasting

    def noting(size):
        blocks.append(weakref.ref(block := allocate(size)))
        return block

    monkeypatch.setattr(recycling, "allocate_lasting", noting)
    recycler = recycling.Recycler()
    for rows in range(512, 520):
        recycler.empty(Layout((rows, 128), (128, 1)))
    assert [block() is not None for block in blocks] == [False] * 7 + [True]
    recycler.release()
    assert blocks[-1]() is None
