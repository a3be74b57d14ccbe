"""The bytes that one rank of a pipeline stage sends in a step, by axis."""

from collections import defaultdict
from typing import NamedTuple

from mpt.models.gpt import GPTModel
from mpt.models.layers import MoESpec
from mpt.models.layers.spec import SublayerSpec
from mpt.parallel.dispatch import even_reach
from mpt.parallel.layout import Layout
from mpt.planning.holdings import Holdings
from mpt.planning.job import Grid, Job


class _Passes(NamedTuple):
    """How many times a model goes over a step's tokens."""

    sampling: int
    scoring: int
    training: int


class _Sent(NamedTuple):
    """The hidden rows that a sublayer sends along one axis, per token and pass."""

    sampling: float
    forward: float
    backward: float


def step_traffic(job: Job, held: Holdings, grid: Grid, recompute: bool, generates: bool) -> dict[str, float]:
    axes = ["TP", "PP", "DP", *(name for name, size in (("EP", grid.ep), ("CP", grid.cp)) if size > 1)]
    sent = dict.fromkeys(axes, 0.0)
    tokens = job.samples.total / grid.dp
    trained = {learner.name for learner in held.learners}
    for role, model in held.models.items():
        passes = _Passes(
            sampling=int(generates and role == "actor"),
            scoring=int(role not in trained or (job.is_rl and model.score is not None)),
            training=job.updates // job.minibatches if role in trained else 0,
        )
        hidden_bytes = tokens * model.config.hidden_size * job.dtype.itemsize
        sent["PP"] += hidden_bytes * _rows_between_stages(model.layout, passes)
        for axis, rows in _rows_in_blocks(model, passes, recompute).items():
            sent[axis] += hidden_bytes * rows
    for learner in held.learners:
        for bucket in learner.optimizer.buckets:
            others_share = 1 - 1 / bucket.axis.size
            sent["DP"] += job.updates * (bucket.gradients.nbytes + bucket.weights.nbytes) * others_share
            if bucket.is_tied and grid.pp > 1:
                sent["PP"] += job.updates * bucket.state["gradient"].nbytes
    return sent


def _rows_between_stages(layout: Layout, passes: _Passes) -> float:
    onward = layout.virtual_stages - layout.pp.is_last
    back = layout.virtual_stages - layout.pp.is_first
    # Except in sampling, sequence parallelism leaves each TP rank only its share of the rows to send.
    shared_sends = (passes.scoring + passes.training) * onward + passes.training * back
    return passes.sampling * onward + shared_sends / layout.tp.size


def _rows_in_blocks(model: GPTModel, passes: _Passes, recompute: bool) -> dict[str, float]:
    rows: dict[str, float] = defaultdict(float)
    cp = model.layout.cp.size
    backward_blocks = set(model.backward_blocks)
    for block in model.blocks:
        backward = passes.training if block in backward_blocks else 0
        forward = passes.scoring + passes.training + (backward if recompute else 0)
        for spec in block.spec.sublayers:
            for axis, sent in _sublayer_sends(spec, model.layout):
                rows[axis] += passes.sampling * sent.sampling + forward * sent.forward + backward * sent.backward
        if cp > 1:
            exchanged = block.spec.mixer.head_exchange(model.layout.tp.size, cp).exchanged / model.config.hidden_size
            rows["CP"] += (forward + backward) * exchanged * (cp - 1) / cp
    return rows


def _sublayer_sends(spec: SublayerSpec, layout: Layout) -> list[tuple[str, _Sent]]:
    tp = layout.tp.size
    ep = layout.ep.size
    # One gather or scatter over TP sends this share of the rows.
    move = (tp - 1) / tp
    if not isinstance(spec, MoESpec):
        # The backward pass gathers the input again, since the forward pass kept only this rank's share.
        return [("TP", _Sent(2 * move, 2 * move, 3 * move))]
    shared = _sublayer_sends(spec.shared, layout) if spec.shared else []
    if ep == 1:
        return [("TP", _Sent(2 * move, 2 * move, 2 * move)), *shared]
    dispatched = 2 * even_reach(spec.experts, spec.top_k, tp * ep) * (tp * ep - 1) / tp
    # Sampling counts as decoding, which gathers and scatters all rows.
    return [("TP", _Sent(2 * move, 0, 0)), ("EP", _Sent(2 * (ep - 1), dispatched, dispatched)), *shared]
