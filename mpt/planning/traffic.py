"""The bytes that one rank of a pipeline stage sends in a step, by axis."""

from collections import defaultdict
from typing import NamedTuple

from mpt.models.gpt import GPTModel
from mpt.models.layers import MoESpec
from mpt.models.layers.spec import MixerSpec, SublayerSpec
from mpt.parallel.dispatch import even_reach
from mpt.parallel.layout import Layout
from mpt.planning.holdings import GATHERED, Holdings
from mpt.planning.job import Grid, Job
from mpt.training.rl.old_policy import reads_old_logprobs


class Passes(NamedTuple):
    """How many times a model goes over a step's tokens."""

    sampling: int = 0
    scoring: int = 0
    training: int = 0


class Sent(NamedTuple):
    """The hidden rows that a sublayer sends along one axis, per token and pass."""

    sampling: float
    forward: float
    backward: float


def count_passes(job: Job, role: str, is_trained: bool) -> Passes:
    samples = job.is_rl and role == "actor"
    # An actor that did not sample on its own present weights may have to score the samples itself.
    is_off_policy = samples and (job.config.rollout.max_staleness > 0 or job.config.rollout.engine == "remote")
    has_values = role == "critic" or bool(job.critic and job.critic.on_actor)
    scores = not is_trained or (is_off_policy and reads_old_logprobs(job.config)) or has_values
    return Passes(scoring=int(scores), training=job.epochs if is_trained else 0)


def step_traffic(job: Job, held: Holdings, grid: Grid, recompute: bool) -> dict[str, float]:
    """It leaves out the transfer of weights to a generation layout."""
    axes = ["TP", "PP", "DP", *(name for name, size in (("EP", grid.ep), ("CP", grid.cp)) if size > 1)]
    sent = defaultdict(float, dict.fromkeys(axes, 0.0))
    uses = [(held.sampler, Passes(sampling=1))] if held.sampler else []
    for role, model in held.models.items():
        passes = count_passes(job, role, role in held.trained)
        uses.append((model, passes))
        sent["DP"] += passes.scoring * held.sizes.get((role, GATHERED), 0) * (1 - 1 / model.layout.dp.size)
    for model, passes in uses:
        hidden_bytes = job.samples.total / model.layout.dp.size * model.config.hidden_size * job.dtype.itemsize
        sent["PP"] += hidden_bytes * _rows_between_stages(model.layout, passes)
        for axis, rows in _rows_in_blocks(model, passes, recompute).items():
            sent[axis] += hidden_bytes * rows
    for learner in held.learners:
        for bucket in learner.optimizer.buckets:
            others_share = 1 - 1 / bucket.axis.size
            sent["DP"] += job.updates * (bucket.gradients.nbytes + bucket.weights.nbytes) * others_share
            if bucket.is_tied and grid.pp > 1:
                sent["PP"] += job.updates * bucket.state["gradient"].nbytes
    return dict(sent)


def _rows_between_stages(layout: Layout, passes: Passes) -> float:
    onward = layout.virtual_stages - layout.pp.is_last
    back = layout.virtual_stages - layout.pp.is_first
    # Except in sampling, sequence parallelism leaves each TP rank only its share of the rows to send.
    shared_sends = (passes.scoring + passes.training) * onward + passes.training * back
    return passes.sampling * onward + shared_sends / layout.tp.size


def _rows_in_blocks(model: GPTModel, passes: Passes, recompute: bool) -> dict[str, float]:
    rows: dict[str, float] = defaultdict(float)
    cp = model.layout.cp.size
    backward_blocks = set(model.backward_blocks)
    for block in model.blocks:
        backward = passes.training if block in backward_blocks else 0
        forward = passes.scoring + passes.training + (backward if recompute else 0)
        for spec in block.spec.sublayers:
            for axis, sent in sublayer_sends(spec, model.layout):
                rows[axis] += passes.sampling * sent.sampling + forward * sent.forward + backward * sent.backward
        if cp > 1:
            rows["CP"] += (forward + backward) * mixer_sends(block.spec.mixer, model.layout)
    return rows


def mixer_sends(spec: MixerSpec, layout: Layout) -> float:
    """The hidden rows that a token mixer sends over CP, per token of this rank and pass."""
    cp = layout.cp.size
    return spec.head_exchange(layout.tp.size, cp).exchanged / spec.hidden_size * (cp - 1) / cp


def sublayer_sends(spec: SublayerSpec, layout: Layout) -> list[tuple[str, Sent]]:
    tp = layout.tp.size
    ep = layout.ep.size
    # One gather or scatter over TP sends this share of the rows.
    move = (tp - 1) / tp
    if not isinstance(spec, MoESpec):
        # The backward pass gathers the input again, since the forward pass kept only this rank's share.
        return [("TP", Sent(2 * move, 2 * move, 3 * move))]
    shared = sublayer_sends(spec.shared, layout) if spec.shared else []
    if ep == 1:
        return [("TP", Sent(2 * move, 2 * move, 2 * move)), *shared]
    dispatched = 2 * even_reach(spec.experts, spec.top_k, tp * ep) * (tp * ep - 1) / tp
    # Sampling counts as decoding, which gathers and scatters all rows.
    return [("TP", Sent(2 * move, 0, 0)), ("EP", Sent(2 * (ep - 1), dispatched, dispatched)), *shared]
