"""The checksums by which two trials are compared."""

import pytest
import torch

from ipy_autograd.fixes.trials import checksums as module
from ipy_autograd.fixes.trials.checksums import checksum, checksums, distance


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(module, "_STACKED", 5000)
    monkeypatch.setattr(module, "_CHUNK", 8000)
    generator = torch.Generator().manual_seed(0)
    shapes = [(), (3,), (4, 6), (6, 4), (1025,), (41, 25), (20_001,)] * 6
    made = [torch.randn(shape, generator=generator) for shape in shapes]
    return [*made, made[2].t(), made[2].half(), made[2].cfloat(), made[2] > 0, made[2].to_sparse()]


def test_a_tensor_has_the_same_checksum_alone_and_among_others(tensors):
    given = [None, *tensors, torch.empty(0), torch.empty(3, device="meta")]
    for tensor, together in zip(given, checksums(given), strict=True):
        assert distance(together, checksum(tensor)) < 1e-6


def test_a_changed_element_changes_only_the_checksum_of_its_tensor(tensors):
    before = checksums(tensors)
    for index in range(7, 14):
        changed = [tensor.clone() for tensor in tensors]
        changed[index].view(-1)[-1] += 1
        gaps = map(distance, checksums(changed), before)
        assert [at for at, gap in enumerate(gaps) if gap > 1e-3] == [index]
