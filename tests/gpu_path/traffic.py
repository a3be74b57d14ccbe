"""Records a rank's communication, and replays all ranks' records under rules as strict as NCCL's can be."""

import contextlib
from collections import deque
from typing import NamedTuple
from unittest import mock

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu_path.host_syncs import tensors_in


class Group(NamedTuple):
    name: str
    ranks: tuple


class Collective(NamedTuple):
    group: Group
    op: str
    signature: tuple
    """What all ranks must agree on: shapes, types, the root and the reduction."""
    splits: tuple = ()
    """Of an all-to-all: the rows sent to each rank, and those expected from each."""


class Transfer(NamedTuple):
    group: Group
    source: int
    target: int
    batched: bool
    signature: tuple


class Recorder(TorchDispatchMode):
    """Listens at the dispatcher, which every call reaches. An operation is a `Collective` or a list of `Transfer`s."""

    def __init__(self):
        super().__init__()
        self.operations, self.batch = [], None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            self._record(op._opname, dict(zip((each.name for each in op._schema.arguments), args, strict=False)))
        return op(*args, **kwargs or {})

    def _record(self, op, arguments):
        handle = dist.ProcessGroup.unbox(arguments["process_group"])
        group, me = Group(handle.group_name, tuple(dist.get_process_group_ranks(handle))), dist.get_rank()
        splits = tuple(arguments[name] for name in ("input_split_sizes", "output_split_sizes") if arguments.get(name))
        tensors = tensors_in(list(arguments.values()))
        # A scalar counts as one element: torch 2.11's stages greet each other with one of each.
        signature = tuple((tuple(each.shape[bool(splits) :]) or (1,), each.dtype, each.device.type) for each in tensors)
        if op in ("send", "recv_"):
            ends = (me, group.ranks[arguments["dst"]]) if op == "send" else (group.ranks[arguments["src"]], me)
            transfer = Transfer(group, *ends, self.batch is not None, signature)
            self.operations.append([transfer]) if self.batch is None else self.batch.append(transfer)
        else:
            reduction = arguments["reduce_op"].op() if "reduce_op" in arguments else None
            self.operations.append(Collective(group, op, (*signature, arguments.get("root_rank"), reduction), splits))


@contextlib.contextmanager
def recording():
    recorder, run_batch = Recorder(), dist.batch_isend_irecv

    def batch_isend_irecv(transfers):
        recorder.batch = []
        works = run_batch(transfers)
        recorder.operations.append(recorder.batch)
        recorder.batch = None
        return works

    with mock.patch.object(dist, "batch_isend_irecv", batch_isend_irecv), recorder:
        yield recorder.operations


def replay(records):
    """Each rank blocks in an operation until all of it is matched. Fails on a deadlock or a mismatch."""
    queues = [deque(each if isinstance(each, Collective) else list(each) for each in record) for record in records]
    opened = set()
    while any(queues):
        advanced = [_advance(rank, queues, opened) for rank in range(len(queues))]
        assert any(advanced), "deadlock:" + "".join(f"\nrank {r} waits in {q[0]}" for r, q in enumerate(queues) if q)


def _advance(rank, queues, opened):
    def current(rank):
        return queues[rank][0] if queues[rank] else None

    operation = current(rank)
    if isinstance(operation, Collective):
        calls = [current(member) for member in operation.group.ranks]
        if not all(isinstance(call, Collective) and call.group == operation.group for call in calls):
            return False
        _check_collective(calls)
        opened.add(operation.group)
        for member in operation.group.ranks:
            queues[member].popleft()
        return True
    for send in (transfer for transfer in operation or () if transfer.source == rank):
        posted = current(send.target) if isinstance(current(send.target), list) else []
        # A batch uses the group's communicator, and a lone transfer one of its own: they never meet.
        if receive := next((transfer for transfer in posted if transfer[:4] == send[:4]), None):
            assert receive == send, f"mismatch: sent {send}, expected {receive}"
            assert send.group in opened or not send.batched, f"deadlock: {send} is its group's first operation"
            for end in (rank, send.target):
                current(end).remove(send)
                if not current(end):
                    queues[end].popleft()
            return True
    return False


def _check_collective(calls):
    assert all(call[:3] == calls[0][:3] for call in calls), f"mismatch: {calls}"
    if calls[0].splits:
        sent, expected = zip(*(call.splits for call in calls), strict=True)
        assert list(zip(*sent, strict=True)) == list(map(tuple, expected)), f"mismatch: {calls}"
