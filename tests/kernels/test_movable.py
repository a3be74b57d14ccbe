"""The kernels must follow a cache's place."""

import pytest
import torch

from mpt_kernels import Movable, places_of, rotary_qkv


def test_a_write_goes_to_the_place_and_stays_within_its_size(device):
    decoy, memory = torch.zeros(1, 16, 1, 16, device=device), torch.zeros(2, 3, 16, 1, 16, device=device)
    cache = [Movable(decoy, place) for place in places_of([memory[0, :2], memory[1, :2]]).to(device)]
    qkv, slots = torch.randn(3, 3, 16, device=device), torch.tensor([31, 32, -1], device=device)
    rotary_qkv(qkv, 1, None, slots, cache=cache, slots=slots, backend="triton")
    expected = torch.zeros_like(memory)
    expected[:, 1, 15, 0] = qkv[0, 1:]
    assert torch.equal(memory, expected) and not decoy.any()


def test_bad_places_are_refused(device):
    pages, slots = torch.zeros(1, 16, 1, 16, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        places_of([pages.flatten()[1:]])
    cache = [Movable(pages, places_of([pages])[0].int().to(device))] * 2
    with pytest.raises(ValueError, match="int64"):
        rotary_qkv(pages.new_zeros(1, 3, 16), 1, None, slots, cache=cache, slots=slots, backend="triton")
