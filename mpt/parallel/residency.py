"""Which of a model's weights are on this rank now, and which are still arriving from the other DP ranks."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from mpt.errors import UsageError
from mpt.parallel.buckets import Bucket, FlatWeights, flatten_frozen
from mpt.parallel.layout import Layout
from mpt.parallel.shards import model_parts


class Residency:
    """A model has all its weights, unless `keep_only_shares` was called. Then it has them only inside `gathered`.

    Gathers are started by all ranks at the same point in their calls. Waiting for one is up to each rank.
    """

    def __init__(self) -> None:
        self.flats: list[FlatWeights] = []
        """The buffers of which an idle rank keeps only its share, in the order of the forward pass."""
        self._arrivals: dict[Tensor, dist.Work] = {}
        self._overlaps = False

    @property
    def gathered_bytes(self) -> int:
        """What `gathered` adds to the memory of an idle model."""
        return sum(flat.weights.nbytes for flat in self.flats)

    def keep_only_shares(
        self, model: nn.Module, layout: Layout, buckets: Sequence[Bucket], spared: Iterable[Tensor]
    ) -> None:
        """`buckets` hold the weights that train. Frozen ones stay whole if they use the storage of any of `spared`."""
        storages = {tensor.untyped_storage() for tensor in (*spared, *(bucket.weights for bucket in buckets))}
        # Vectors are small, and a checkpoint reads and writes a router's fixed bias at any time.
        frozen = [
            part
            for part in model_parts(model, layout.tp)
            if part.parameter.ndim > 1
            and part.parameter.is_floating_point()
            and part.parameter.untyped_storage() not in storages
            and part.reduction_axis(layout).size > 1
        ]
        for flat in itertools.chain(buckets, flatten_frozen(frozen, layout)):
            if flat.axis.size > 1:
                flat.separate_share()
                flat.release()
                self.flats.append(flat)
        order = {parameter: index for index, parameter in enumerate(model.parameters())}
        self.flats.sort(key=lambda flat: min(order[parameter] for parameter in flat.starts))
        # torch calls only the hooks of the module that is asked and of those below it, and a user may ask any.
        for module in model.modules() if self.flats else ():
            module.register_state_dict_pre_hook(self._before_state_dict)
            module.register_load_state_dict_pre_hook(self._before_state_dict)

    def idle_tensors(self, model: nn.Module) -> list[Tensor]:
        """The tensors that hold the idle model: its shares, and the weights that stay whole."""
        split = {parameter for flat in self.flats for parameter in flat.starts}
        return [*(flat.share for flat in self.flats), *(each for each in model.parameters() if each not in split)]

    @contextlib.contextmanager
    def gathered(self, only_frozen: bool = False) -> Iterator[None]:
        """All ranks that hold the model enter this together. Inside another such block, it does nothing."""
        absent = [flat for flat in self.flats if not (flat.is_whole or (only_frozen and isinstance(flat, Bucket)))]
        try:
            self.gather(absent)
            yield
            if absent:
                self.wait()
        finally:
            for flat in absent:
                flat.release()

    @contextlib.contextmanager
    def overlapping(self) -> Iterator[None]:
        """Inside this, `gather` returns at once, so whatever reads a weight must call `wait_for` or `wait` first."""
        outer, self._overlaps = self._overlaps, True
        try:
            yield
        finally:
            self._overlaps = outer
        # After a failure this is skipped, since the rank that it would wait for may be dead.
        self.wait()

    def gather(self, flats: Iterable[FlatWeights]) -> None:
        for flat in flats:
            self._arrivals |= dict.fromkeys(flat.starts, flat.start_gather())
        if not self._overlaps:
            self.wait()

    def wait_for(self, *modules: nn.Module | None) -> None:
        """On a GPU, only the current stream waits."""
        if self._arrivals:
            self._wait([parameter for module in modules if module is not None for parameter in module.parameters()])

    def wait(self) -> None:
        self._wait(list(self._arrivals))

    def require_whole(self) -> None:
        if not all(flat.is_whole for flat in self.flats):
            raise UsageError(
                "Between its phases, this model has only its DP share of the weights. "
                "Use it inside `with role.active():` on every rank, where `role` is one of `trainer.roles.loaded`."
            )

    def _before_state_dict(self, *_: Any) -> None:
        """Otherwise `torch.save(model.state_dict())` would store the NaN of an idle model."""
        self.require_whole()

    def _wait(self, parameters: list[Tensor]) -> None:
        gathers = [self._arrivals.pop(parameter) for parameter in parameters if parameter in self._arrivals]
        for gather in dict.fromkeys(gathers):
            gather.wait()
