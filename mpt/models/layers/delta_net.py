"""The gated delta net: a token mixer that keeps a state of fixed size per head, in place of keys and values."""

import functools
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpt.errors import require
from mpt.models.batch import LayerCache, TokenBatch
from mpt.models.layers.norm import NormSpec
from mpt.models.layers.spec import Footprint, HeadExchange, RecurrentState, TPLimit
from mpt.parallel.context import own_run, to_own_heads, to_own_rows
from mpt.parallel.layers import ColumnParallelLinear, Projection, RowParallelLinear, zero_parameter
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Part
from mpt_kernels.attention import AttentionPlan
from mpt_kernels.backend import Backend
from mpt_kernels.checks import check_delta_rule
from mpt_kernels.convolution import causal_conv, causal_conv_step
from mpt_kernels.delta import DeltaGates, delta_rule, delta_rule_step
from mpt_kernels.movable import tensor_of
from mpt_kernels.recurrence import CHUNK, RecurrentPlan


@dataclass(frozen=True)
class DeltaNetSpec:
    hidden_size: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int = 4
    norm_eps: float = 1e-6
    """For the RMSNorm on each value head's result."""

    def __post_init__(self) -> None:
        sizes = (self.key_heads, self.value_heads, self.key_dim, self.value_dim)
        require(min(sizes) > 0, f"A model's sizes must be above 0, but its delta net's heads and sizes are {sizes}.")
        require(self.value_heads % self.key_heads == 0, "A delta net's key heads must divide its value heads.")
        require(self.conv_width > 1, f"A delta net's convolution must be wider than 1, not {self.conv_width}.")

    @property
    def key_features(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_features(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> dict[str, int]:
        """The features that go through the convolution, in order."""
        return {"query": self.key_features, "key": self.key_features, "value": self.value_features}

    @property
    def projections(self) -> dict[str, int]:
        """The features of the input projection, in order."""
        return self.channels | {"gate": self.value_features, "beta": self.value_heads, "decay": self.value_heads}

    @property
    def flops_per_token(self) -> int:
        linears = self.hidden_size * (sum(self.projections.values()) + self.value_features)
        convolution = self.conv_width * sum(self.channels.values())
        # A token reads the state with its key, adds to it, and reads it with its query.
        rule = 3 * self.key_dim * self.value_features
        return 2 * (linears + convolution + rule)

    @property
    def flops_per_pair(self) -> int:
        return 0

    @property
    def tp_limit(self) -> TPLimit:
        sizes = frozenset(tp for tp in range(1, self.key_heads + 1) if self.key_heads % tp == 0)
        return TPLimit(sizes, f"the {self.key_heads} key heads of a delta net")

    @property
    def separable_heads(self) -> int:
        return self.key_heads

    def head_exchange(self, tp: int, cp: int) -> HeadExchange:
        sent = (sum(self.channels.values()) + 2 * self.value_heads) // tp
        # The gate shares its storage with what was sent, so both copies are kept.
        return HeadExchange(sent + self.value_features // tp, saved=sent)

    def cache_state(self, tp: int) -> RecurrentState:
        shape = (self.value_heads // tp, self.key_dim, self.value_dim)
        return RecurrentState(self.conv_width, sum(self.channels.values()) // tp, shape)

    def matmul_sizes(self, tp: int) -> dict[str, int]:
        projected = sum(self.projections.values())
        return {"delta net width": self.value_features // tp, "delta net projection width": projected // tp}

    def footprint(self, tp: int, frozen: Set[str]) -> Footprint:
        projected = sum(self.projections.values()) / tp
        values = self.value_features / tp
        # The convolution and the rule keep their inputs. So do the norm and both factors of the gate's product.
        saved = projected + sum(self.channels.values()) / tp + 3 * values
        if "delta_in" not in frozen:
            saved += self.hidden_size / tp
        if "delta_out" not in frozen:
            saved += values
        scratch = self._rule_scratch / tp
        # This share is fitted to the forward pass's allocations.
        forward_scratch = 0.7 * scratch
        return Footprint(saved, projected, row_input=values, scratch=scratch, forward_scratch=forward_scratch)

    @property
    def _rule_scratch(self) -> float:
        """The peak of the rule's backward pass per token. The factors are fitted to its allocations in 16 bits."""
        state = self.key_dim * self.value_dim / CHUNK
        per_value_head = 19 * CHUNK + 4 * (self.key_dim + self.value_dim) + 3 * state
        per_key_head = 3 * CHUNK + 8 * self.key_dim
        return self.value_heads * per_value_head + self.key_heads * per_key_head

    def build(self, layout: Layout, dtype: torch.dtype, kernels: Backend) -> "DeltaNet":
        if kernels == "triton" and layout.device.type == "cuda":
            self._check_kernels(layout.device, dtype)
        return DeltaNet(self, layout, dtype, kernels)

    def _check_kernels(self, device: torch.device, dtype: torch.dtype) -> None:
        outcome = check_delta_rule(device, dtype, self.key_dim, self.value_dim)
        errors = f"errors of {outcome.value_error:.1e} in values and {outcome.gradient_error or 0:.1e} in gradients"
        require(
            outcome.passed,
            f"The delta rule's Triton kernels failed their check on this GPU, with {outcome.exception or errors}. "
            "Upgrade Triton, or set kernels=torch.",
        )


class Convolution(nn.Module):
    """The weight of a depthwise convolution. Each rank has its share of each named run of channels."""

    def __init__(self, channels: Mapping[str, int], width: int, layout: Layout, dtype: torch.dtype) -> None:
        super().__init__()
        self.tp = layout.tp
        self.channels = dict(channels)
        self.weight = zero_parameter(layout, dtype, sum(channels.values()) // self.tp.size, width)

    def parts(self, local: Part) -> Iterator[Part]:
        start = 0
        for name, count in self.channels.items():
            own = self.tp.share(count)
            rows = range(start, start + len(own))
            yield Part(f"conv_{name}", (count, local.shape[1]), (own.start, 0), local.parameter, rows)
            start = rows.stop


class DeltaNet(nn.Module):
    """Each TP rank has some key heads, with their value heads, convolution channels and decay rates.

    The projections' names start with `delta_`, because an adapter groups them otherwise than it does attention's.
    """

    def __init__(self, spec: DeltaNetSpec, layout: Layout, dtype: torch.dtype, kernels: Backend) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.tp = layout.tp
        projections = {f"delta_{name}": Projection(features) for name, features in spec.projections.items()}
        self.delta_in = ColumnParallelLinear(spec.hidden_size, projections, layout, bias=False, dtype=dtype)
        self.conv = Convolution(spec.channels, spec.conv_width, layout, dtype)
        # Published checkpoints keep `A_log` and the norm's weight in fp32.
        self.A_log = zero_parameter(layout, torch.float32, spec.value_heads // self.tp.size)
        self.dt_bias = zero_parameter(layout, dtype, spec.value_heads // self.tp.size)
        self.delta_norm = NormSpec(spec.value_dim, spec.norm_eps, rms=True).build(layout, torch.float32, kernels)
        self.delta_out = RowParallelLinear(spec.value_features, spec.hidden_size, layout, bias=False, dtype=dtype)

    def parts(self, local: Part) -> Iterator[Part]:
        """These are the parts of `A_log` and `dt_bias`."""
        heads = self.spec.value_heads
        yield replace(local, shape=(heads,), offset=(self.tp.share(heads).start,), copies=1)

    def forward(
        self,
        x: Tensor,
        batch: TokenBatch,
        rotary: Tensor | None,
        cache: LayerCache | None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Advances the states in `cache`, if there is one. With `rows`, only those rows come out."""
        widths = self.delta_in.widths
        qkv, gate, beta, decay = self.delta_in(x, batch.sequence_parallel).split([sum(widths[:3]), *widths[3:]], 1)
        if batch.cp.size > 1:
            mixed = self._mix_over_cp(qkv, decay, beta, batch)
        else:
            mixed = self._mix(qkv, DeltaGates(decay, beta, self.A_log, self.dt_bias), batch, cache)
        mixed = self.delta_norm(mixed, None)[0].flatten(1) * F.silu(gate)
        if rows is not None:
            mixed = mixed.index_select(0, rows)
        return self.delta_out(mixed, batch.sequence_parallel)

    def _mix(self, qkv: Tensor, gates: DeltaGates, batch: TokenBatch, cache: LayerCache | None) -> Tensor:
        weight, width = self.conv.weight, self.spec.conv_width
        if cache and batch.state_slots is not None:
            rounds = (self._step(qkv, gates, cache, slots, batch.state_sources) for slots in batch.state_slots)
            # A row's result is zero in all rounds but its own.
            return functools.reduce(torch.add, rounds)
        if cache:
            plan = batch.recurrent_plans[width]
        else:
            assert isinstance(batch.visibility, AttentionPlan)
            plan = batch.visibility.derive(RecurrentPlan, width)
        windows, states = map(tensor_of, cache) if cache else (None, None)
        qkv = causal_conv(qkv, weight, plan, windows=windows, backend=self.kernels)
        return delta_rule(*self._split_heads(qkv), gates, plan, states=states, backend=self.kernels)

    def _step(self, qkv: Tensor, gates: DeltaGates, cache: LayerCache, slots: Tensor, sources: Tensor | None) -> Tensor:
        windows, states = cache
        qkv = causal_conv_step(qkv, self.conv.weight, windows, slots, sources=sources, backend=self.kernels)
        return delta_rule_step(*self._split_heads(qkv), gates, states, slots, sources=sources, backend=self.kernels)

    def _mix_over_cp(self, qkv: Tensor, decay: Tensor, beta: Tensor, batch: TokenBatch) -> Tensor:
        """Each CP rank runs the convolution and the rule over the rows of them all, with its share of the heads."""
        assert isinstance(batch.visibility, AttentionPlan)
        cp, widths = batch.cp, self.delta_in.widths[:3]
        arrived = to_own_heads([*qkv.split(widths, 1), decay, beta], cp)
        qkv, decay, beta = arrived.split([each.shape[1] // cp.size for each in (qkv, decay, beta)], 1)
        weight = torch.cat([own_run(channels, cp) for channels in self.conv.weight.split(widths)])
        gates = DeltaGates(decay, beta, own_run(self.A_log, cp), own_run(self.dt_bias, cp))
        plan = batch.visibility.derive(RecurrentPlan, self.spec.conv_width)
        qkv = causal_conv(qkv, weight, plan, backend=self.kernels)
        return to_own_rows(delta_rule(*self._split_heads(qkv, cp.size), gates, plan, backend=self.kernels), cp)

    def _split_heads(self, qkv: Tensor, cp: int = 1) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = qkv.split([width // cp for width in self.delta_in.widths[:3]], 1)
        key_shape = (-1, self.spec.key_dim)
        return q.unflatten(1, key_shape), k.unflatten(1, key_shape), v.unflatten(1, (-1, self.spec.value_dim))
