"""Compares each Triton kernel's values and gradients with those of its reference implementation, on this machine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

import mpt_kernels as ops

# These bound the relative error in the L2 norm. The reference implementation runs in fp32 on the same inputs, so a
# 16-bit kernel is allowed the error of four roundings.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4 * 2.0**-11, torch.bfloat16: 4 * 2.0**-8}
ROWS, HEADS, KV_HEADS, HEAD_SIZE, WIDTH, VOCAB, PADDED_VOCAB = 13, 4, 2, 64, 96, 300, 384


@dataclass(frozen=True)
class Outcome:
    op: str
    dtype: torch.dtype
    value_error: float = 0.0
    gradient_error: float | None = None
    exception: str = ""

    @property
    def passed(self) -> bool:
        errors = (self.value_error, self.gradient_error or 0.0)
        return not self.exception and all(error <= TOLERANCES[self.dtype] for error in errors)


class _Trial:
    """One run of an op. Every trial draws the same inputs, rounded to `rounding` and held in `dtype`."""

    def __init__(
        self, backend: str, device: torch.device, dtype: torch.dtype, rounding: torch.dtype, thorough: bool
    ) -> None:
        self.backend = backend
        self.device = device
        self.dtype = dtype
        self.rounding = rounding
        self.thorough = thorough
        """Whether the kernel under test runs on a GPU, which has time for larger sizes."""
        self.generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []

    def constant(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.generator) * scale).to(self.rounding).to(self.device, self.dtype)

    def leaf(self, *shape: int, scale: float = 1.0) -> Tensor:
        self.leaves.append(self.constant(*shape, scale=scale).requires_grad_())
        return self.leaves[-1]

    def integers(self, limit: int, count: int = ROWS) -> Tensor:
        return torch.randperm(limit, generator=self.generator)[:count].to(self.device)

    def run(self, op: "Callable[[_Trial], Sequence[Tensor]]") -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        values = op(self)
        if not self.leaves:
            return values, ()
        incoming = [self.constant(*value.shape).to(value.dtype) for value in values]
        return values, torch.autograd.grad(values, self.leaves, incoming)


def _attention(trial: _Trial) -> Sequence[Tensor]:
    # Two samples share a prompt that is longer than a tile.
    end = np.repeat([170, 150, 170], [140, 10, 20])
    positions = np.r_[:150, 140:160]
    q, k, v = (trial.leaf(len(end), heads, HEAD_SIZE) for heads in (2, 1, 1))
    plain = ops.packed_attention(q, k, v, ops.AttentionPlan(end, positions, trial.device), backend=trial.backend)
    short = ops.AttentionPlan.from_lengths([16], trial.device)
    return plain, ops.packed_attention(q[:16], k[:16], v[:16], short, sinks=trial.leaf(2), backend=trial.backend)


def _decode_attention(trial: _Trial) -> Sequence[Tensor]:
    tile = ops.rows_per_tile(HEADS, KV_HEADS)
    int32 = functools.partial(torch.tensor, dtype=torch.int32, device=trial.device)
    tables = ops.PageTables(
        prompt_pages=int32([[3, 1], [3, 1], [0, 2]]),
        prompt_lens=int32([20, 20, 32]),
        own_pages=int32([[4], [6], [5]]),
        own_lens=int32([1, 16, 7]),
        tile_rows=int32(ops.group_tiles(np.array([0, 0, 1]), tile)),
        rows_per_tile=tile,
    )
    q = trial.constant(3, HEADS, HEAD_SIZE)
    keys, values = trial.constant(2, 7, 16, KV_HEADS, HEAD_SIZE)
    # The sinks are large enough to take a good share of the attention.
    choices = (None, trial.constant(HEADS, scale=4.0).abs())
    return [ops.decode_attention(q, keys, values, tables, sinks=sinks, backend=trial.backend) for sinks in choices]


def _head_operands(trial: _Trial) -> tuple[Tensor, Tensor, Tensor]:
    return trial.leaf(ROWS, WIDTH), trial.leaf(PADDED_VOCAB, WIDTH, scale=0.2), trial.integers(VOCAB)


def _linear_logprobs(trial: _Trial) -> Sequence[Tensor]:
    results = ops.linear_logprobs(*_head_operands(trial), temperature=0.7, vocab_size=VOCAB, backend=trial.backend)
    return [each for each in results if each is not None]


def _linear_token_loss(trial: _Trial) -> Sequence[Tensor]:
    def loss(logprobs: Tensor, entropy: Tensor, rows: slice) -> Tensor:
        return (logprobs.square() + entropy).sum()

    return ops.linear_token_loss(*_head_operands(trial), loss, vocab_size=VOCAB, backend=trial.backend)[:1]


def _linear_divergence(trial: _Trial) -> Sequence[Tensor]:
    student = _head_operands(trial)[:2]
    teacher = trial.constant(ROWS, WIDTH), trial.constant(PADDED_VOCAB, WIDTH, scale=0.2)
    betas = (1.0, 0.0, 0.3) if trial.thorough else (0.3,)
    divergence = functools.partial(ops.linear_divergence, *student, *teacher, vocab_size=VOCAB, backend=trial.backend)
    return [divergence(beta=beta)[0] for beta in betas]


def _cross_entropy(trial: _Trial) -> Sequence[Tensor]:
    logits, labels = trial.leaf(ROWS, PADDED_VOCAB), trial.integers(VOCAB)
    return [ops.cross_entropy(logits, labels, vocab_size=VOCAB, backend=trial.backend)]


def _sample(trial: _Trial) -> Sequence[Tensor]:
    logits = trial.constant(4, PADDED_VOCAB).float()
    temperature = torch.linspace(0, 1.5, 4, device=trial.device)
    seeds, positions = trial.integers(1000, 4), trial.integers(1000, 4)
    entropy = torch.empty_like(temperature)
    tokens, logprobs = ops.sample(
        logits, seeds, positions, temperature, entropy_out=entropy, vocab_size=VOCAB, backend=trial.backend
    )
    return torch.nn.functional.one_hot(tokens, VOCAB), logprobs, entropy


def _add_norm(trial: _Trial) -> Sequence[Tensor]:
    x, residual, weight = trial.leaf(ROWS, WIDTH), trial.leaf(ROWS, WIDTH), trial.leaf(WIDTH)
    layer_norm = ops.add_norm(x, residual, weight, trial.leaf(WIDTH), eps=1e-5, rms=False, backend=trial.backend)
    rms_normed, _ = ops.add_norm(x, None, weight, None, eps=1e-5, rms=True, backend=trial.backend)
    return *layer_norm, rms_normed


def _rotary_qkv(trial: _Trial) -> Sequence[Tensor]:
    qkv = trial.leaf(ROWS, HEADS + 2 * KV_HEADS, HEAD_SIZE)
    angles = trial.constant(32, HEAD_SIZE // 2).float()
    table = torch.cat((angles.cos(), angles.sin()), dim=1)
    positions = trial.integers(32)
    whole = ops.rotary_qkv(qkv, HEADS, table, positions, backend=trial.backend)
    partial = ops.rotary_qkv(qkv[:2], HEADS, table[:, : HEAD_SIZE // 4], positions[:2], backend=trial.backend)
    return *whole, *partial


def _cache_write(trial: _Trial) -> Sequence[Tensor]:
    qkv = trial.constant(ROWS, HEADS + 2 * KV_HEADS, HEAD_SIZE)
    slots = trial.integers(32)
    keys, values = trial.constant(2, 2, 16, KV_HEADS, HEAD_SIZE)
    ops.rotary_qkv(qkv, HEADS, None, slots, cache=(keys, values), slots=slots, backend=trial.backend)
    return keys, values


def _route(trial: _Trial) -> Sequence[Tensor]:
    logits, bias = trial.leaf(4, 12).float(), trial.constant(12, scale=0.1).float()
    grouped = ops.RoutingRule(3, "sigmoid", scale=2.5, groups=3, top_groups=2)
    # A wrong choice shows in the weights.
    _, sigmoid_weights = ops.route(logits, grouped, bias=bias, backend=trial.backend)
    _, softmax_weights = ops.route(logits, ops.RoutingRule(2), backend=trial.backend)
    return sigmoid_weights, softmax_weights


def _expert_mlp(trial: _Trial) -> Sequence[Tensor]:
    """Two of three experts are local. Decoding and training use different tiles, and a GPU checks both."""

    def linear(outputs: int, inputs: int) -> ops.ExpertLinear:
        return ops.ExpertLinear(trial.leaf(2 * outputs, inputs, scale=inputs**-0.5))

    def layer(tokens: int, hidden: int, intermediate: int) -> Tensor:
        indices = torch.stack([trial.integers(3, 2) for _ in range(tokens)])
        operands = trial.leaf(tokens, hidden), indices, trial.leaf(tokens, 2).float()
        layers = linear(2 * intermediate, hidden), linear(hidden, intermediate)
        return ops.expert_mlp(*operands, *layers, first_expert=1, backend=trial.backend)

    return [layer(ROWS, 320, 192), layer(400, 320, 192)] if trial.thorough else [layer(4, 32, 16)]


def _expert_options(trial: _Trial) -> Sequence[Tensor]:
    """Biases, LoRA and gpt-oss's activation. Nothing reaches its limit, where rounding would flip a gradient."""
    tokens, hidden, intermediate, rank = (400, 320, 192, 8) if trial.thorough else (3, 16, 16, 2)

    def linear(outputs: int, inputs: int) -> ops.ExpertLinear:
        weight, bias = trial.constant(2 * outputs, inputs, scale=inputs**-0.5), trial.leaf(2 * outputs, scale=0.2)
        factors = trial.leaf(2 * rank, inputs, scale=inputs**-0.5), trial.leaf(2 * outputs, rank, scale=0.1)
        return ops.ExpertLinear(weight, bias, *factors, 2.0)

    indices = torch.stack([trial.integers(2, 2) for _ in range(tokens)])
    operands = trial.leaf(tokens, hidden, scale=0.5), indices, trial.leaf(tokens, 2).float()
    layers = linear(2 * intermediate, hidden), linear(hidden, intermediate)
    return [ops.expert_mlp(*operands, *layers, activation=ops.ClampedGLU(), backend=trial.backend)]


def _forked_plan(trial: _Trial) -> ops.RecurrentPlan:
    """Two samples share a prompt that is longer than a chunk. A GPU gets loops long enough to be pipelined."""
    lengths = np.array([200, 150, 20] if trial.thorough else [66, 2, 3])
    end = np.repeat(lengths.cumsum()[[2, 1, 2]], lengths)
    return ops.RecurrentPlan(ops.AttentionPlan(end, np.zeros_like(end), trial.device), width=4)


def _causal_conv(trial: _Trial) -> Sequence[Tensor]:
    plan = _forked_plan(trial)
    x, weight = trial.leaf(plan.num_rows, HEAD_SIZE), trial.leaf(HEAD_SIZE, plan.width)
    return [ops.causal_conv(x, weight, plan, backend=trial.backend)]


def _delta_rule(trial: _Trial, head_sizes: tuple[int, int] | None = None) -> Sequence[Tensor]:
    key_dim, value_dim = head_sizes or ((128, 128) if trial.thorough else (16, 16))
    plan = _forked_plan(trial)
    rows = plan.num_rows
    q, k, v = trial.leaf(rows, 1, key_dim), trial.leaf(rows, 1, key_dim), trial.leaf(rows, 2, value_dim)
    # The decay is slow, so that the state and its gradient last from chunk to chunk.
    a_log = trial.constant(2, scale=0.1).float() - 5
    gates = ops.DeltaGates(trial.leaf(rows, 2), trial.leaf(rows, 2), a_log, trial.constant(2))
    return [ops.delta_rule(q, k, v, gates, plan, backend=trial.backend)]


def _delta_decode(trial: _Trial) -> Sequence[Tensor]:
    """The convolution's step and the rule's, in place and then from another slot. The second row is idle."""
    size = 128 if trial.thorough else 16
    slots, later_slots = torch.tensor([[1, -1], [0, -1]], device=trial.device)
    windows, states = trial.constant(2, 3, WIDTH), trial.constant(2, 2, size, size).float()
    x, weight = trial.constant(2, WIDTH), trial.constant(WIDTH, 4)
    q, k, v = trial.constant(2, 4, size).split([1, 1, 2], 1)
    gates = ops.DeltaGates(*trial.constant(2, 2, 2), *trial.constant(2, 2))
    results = [windows, states]
    for targets, sources in ((slots, None), (later_slots, slots)):
        results.append(ops.causal_conv_step(x, weight, windows, targets, sources=sources, backend=trial.backend))
        results.append(ops.delta_rule_step(q, k, v, gates, states, targets, sources=sources, backend=trial.backend))
    return results


def _skinny_linear(trial: _Trial) -> Sequence[Tensor]:
    """A norm, LoRA and a gate, with enough inputs to be cut into slices."""
    inputs, width, rank = (896, 448, 16) if trial.thorough else (256, 16, 4)
    x, residual = trial.constant(2, ROWS, inputs)
    weight, down = (trial.constant(rows, inputs, scale=inputs**-0.5) for rows in (2 * width, 2 * rank))
    norm = ops.InputNorm(residual, trial.constant(inputs), 1e-5)
    lora = ops.LowRank(down, trial.constant(2 * width, rank, scale=0.1), 2.0, (width, width), (0, 1))
    return ops.skinny_linear(x, weight, norm=norm, lora=lora, gated=True, backend=trial.backend)


def _swiglu(trial: _Trial) -> Sequence[Tensor]:
    return [ops.swiglu(trial.leaf(ROWS, 2 * WIDTH), backend=trial.backend)]


def _bias_gelu(trial: _Trial) -> Sequence[Tensor]:
    return [ops.bias_gelu(trial.leaf(ROWS, WIDTH), trial.leaf(WIDTH), approximate="tanh", backend=trial.backend)]


CHECKS = (
    _attention,
    _decode_attention,
    _linear_logprobs,
    _linear_token_loss,
    _linear_divergence,
    _cross_entropy,
    _sample,
    _add_norm,
    _rotary_qkv,
    _cache_write,
    _route,
    _expert_mlp,
    _expert_options,
    _causal_conv,
    _delta_rule,
    _delta_decode,
    _skinny_linear,
    _swiglu,
    _bias_gelu,
)


def check_kernels(device: torch.device, dtype: torch.dtype) -> Iterator[Outcome]:
    """Yields an outcome per op. An exception fails only the op that raised it."""
    for op in CHECKS:
        yield _check(op.__name__.lstrip("_"), op, device, dtype)


@functools.cache
def check_delta_rule(device: torch.device, dtype: torch.dtype, key_dim: int, value_dim: int) -> Outcome:
    """Checks both passes at a model's own head sizes, once per process. Triton has miscompiled such kernels."""
    with torch.inference_mode(False), torch.enable_grad():
        return _check("delta_rule", functools.partial(_delta_rule, head_sizes=(key_dim, value_dim)), device, dtype)


def _check(name: str, op: Callable[[_Trial], Sequence[Tensor]], device: torch.device, dtype: torch.dtype) -> Outcome:
    """The reference implementation runs on the CPU, so that the device's own matmuls are checked too."""
    cpu, thorough = torch.device("cpu"), device.type == "cuda"
    try:
        with np.errstate(all="ignore"):  # The interpreter would warn about lanes that are masked out.
            values, gradients = _Trial("triton", device, dtype, dtype, thorough).run(op)
        expected_values, expected_gradients = _Trial("torch", cpu, torch.float32, dtype, thorough).run(op)
        gradient_error = _error(gradients, expected_gradients) if gradients else None
        return Outcome(name, dtype, _error(values, expected_values), gradient_error)
    except Exception as error:
        return Outcome(name, dtype, exception=repr(error))


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    pairs = [(a.detach().cpu().double(), b.detach().double()) for a, b in zip(actual, expected, strict=True)]
    # torch's max keeps a NaN, which Python's can drop.
    return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
