"""The pipeline's schedule: its order, its bubble and the tensors that it holds."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.pipelining import ScheduleInterleaved1F1B

from mpt.parallel.one_f_one_b import ChunkPass, bubble_share, chunks_in_flight, rank_passes, rank_program
from mpt.parallel.pipeline import run_backward
from mpt.planning.job import Grid
from tests.gpu_path.traffic import Group, Transfer, replay
from tests.planning.shapes import lone_rank

SIZES = [
    *((pp, 1, count) for pp in (2, 3, 4, 8) for count in (1, pp, pp + 1, 9 * pp + 2)),
    *((pp, stages, rounds * pp) for pp in (2, 3, 4, 8) for stages in (2, 3) for rounds in (1, 2, 9)),
]


def count_slots(programs):
    """A forward pass takes one slot and a backward pass two. A tensor moves once both of its ends have asked."""
    programs = [list(reversed(program)) for program in programs]
    asked = [set() for _ in programs]
    inputs = {each.target: each for program in programs for each in program if not isinstance(each, ChunkPass)}
    free_at = [0] * len(programs)
    slot = 0
    while any(programs):
        free = [rank for rank, at in enumerate(free_at) if at <= slot]
        for rank in free:
            while programs[rank] and not isinstance(programs[rank][-1], ChunkPass):
                asked[rank].add(programs[rank].pop())
        for rank in (rank for rank in free if programs[rank]):
            needed = inputs.get(programs[rank][-1])
            if needed is None or sum(needed in each for each in asked) == 2:
                free_at[rank] = slot + (2 if programs[rank].pop().is_backward else 1)
        assert max(free_at) >= slot, "every rank waits"
        slot += 1
    return max(free_at)


def test_an_update_has_the_bubble_of_one_pass_and_cannot_deadlock():
    for pp, stages, count in SIZES:
        programs = [rank_program(pp, rank, stages, count) for rank in range(pp)]
        assert 1 - 3 * stages * count / count_slots(programs) == pytest.approx(bubble_share(pp, stages, count))
        group = Group("pp", tuple(range(pp)))
        transfers = [[each for each in program if not isinstance(each, ChunkPass)] for program in programs]
        replay([[[Transfer(group, a.chunk % pp, b.chunk % pp, False, (a, b))] for a, b in own] for own in transfers])


def test_interleaved_passes_are_in_torchs_order():
    for pp, stages, count in (size for size in SIZES if size[1] > 1):
        sizes = {"n_local_stages": stages, "pp_group_size": pp, "microbatches_per_round": pp, "_n_microbatches": count}
        for rank in range(pp):
            actions = ScheduleInterleaved1F1B._calculate_single_rank_operations(SimpleNamespace(**sizes), rank)
            expected = [(a.microbatch_index, a.stage_index, a.computation_type.value == "B") for a in actions if a]
            assert rank_passes(pp, rank, stages, count) == expected


def most_tensors_held(layout, count, monkeypatch):
    """Counts receive buffers, outputs and gradients that are alive, at each forward pass."""
    storages, counts = weakref.WeakSet(), []
    weight, empty = torch.ones((), requires_grad=True), torch.empty

    def track(tensor):
        storages.add(tensor.untyped_storage())
        return tensor

    def stage(index, virtual_stage, incoming):
        counts.append(len(storages))
        if incoming is not None:
            incoming.register_post_accumulate_grad_hook(lambda leaf: storages.add(leaf.grad.untyped_storage()))
        output = track(weight * (torch.ones(2, 2) if incoming is None else incoming))
        return output.sum() if layout.ends_model(virtual_stage) else output

    with monkeypatch.context() as patch:
        patch.setattr(torch, "empty", lambda shape, **_: track(empty(shape)))
        run_backward(stage, [(2, 2)] * count, torch.float32, layout)
    assert not storages
    return max(counts)


@pytest.mark.parametrize("stages", [1, 2])
def test_memory_does_not_grow_with_the_microbatches(stages, monkeypatch):
    for rank in range(4):
        with lone_rank(Grid(pp=4, virtual_stages=stages), rank) as layout:
            few, many = (most_tensors_held(layout, count, monkeypatch) for count in (16, 48))
        assert few == many <= 2 * chunks_in_flight(4, rank, stages, 48) + 6
