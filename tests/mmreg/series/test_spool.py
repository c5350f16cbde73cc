import pickle
import tracemalloc

import pytest
import torch

from mmreg.series import spool
from mmreg.series.spool import Spool


def test_spool_is_a_sequence_of_independent_copies():
    batch = torch.arange(12.0).view(4, 3)
    items = Spool(batch)
    items[0].zero_()
    assert torch.equal(torch.stack(list(items)), batch)
    assert torch.equal(items[-1], batch[3])
    assert torch.equal(torch.stack(items[1::2]), batch[1::2])
    assert torch.equal(torch.stack(pickle.loads(pickle.dumps(items))), batch)
    with pytest.raises(IndexError):
        items[4]


def test_spool_memory_does_not_grow_with_its_items(monkeypatch):
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", 2**16)
    tracemalloc.start()
    items = Spool(bytes([index]) * 2**16 for index in range(100))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 10 * 2**16
    assert [item[0] for item in items] == list(range(100))
