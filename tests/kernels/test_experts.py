import dataclasses
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils.checkpoint import checkpoint
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from mpt_kernels import ClampedGLU, ExpertLinear, RoutingRule, expert_mlp, route
from mpt_kernels.experts import launch
from tests.gpu_path.host_syncs import no_syncs
from tests.gpu_path.replays import Trace
from tests.kernels.backends import BACKENDS
from tools.compile_check.launches import record_launches

backends = pytest.mark.parametrize("backend", BACKENDS)
slow_backends = pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
# The low limit clamps many values.
CLAMPED = ClampedGLU(1.702, 1.0)


@dataclass
class Problem:
    """A rank that holds `experts` of `all_experts`, from `first_expert` on."""

    tokens: int = 9
    top_k: int = 2
    hidden: int = 24
    intermediate: int = 13
    experts: int = 3
    all_experts: int = 3
    first_expert: int = 0
    biases: bool = False
    rank: int = 0
    activation: ClampedGLU | None = None
    dtype: torch.dtype = torch.float32
    seed: int = 0

    def draw(self, device):
        """The indices, the incoming gradient, and the leaves: x, the weights, and the two layers' tensors."""
        generator = torch.Generator().manual_seed(self.seed)

        def randn(*shape, scale=1.0):
            return (torch.randn(shape, generator=generator) * scale).to(device, self.dtype)

        scores = torch.rand(self.tokens, self.all_experts, generator=generator).to(device)
        weights, indices = scores.topk(self.top_k)
        leaves = [randn(self.tokens, self.hidden), weights]
        for outputs, inputs in (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate):
            leaves.append(randn(self.experts * outputs, inputs, scale=inputs**-0.5))
            leaves.append(randn(self.experts * outputs) if self.biases else None)
            leaves.append(randn(self.experts * self.rank, inputs, scale=inputs**-0.5) if self.rank else None)
            leaves.append(randn(self.experts * outputs, self.rank, scale=self.rank**-0.5) if self.rank else None)
        return indices, randn(self.tokens, self.hidden), copies(leaves)

    def run(self, indices, leaves, backend, **options):
        x, weights, *tensors = leaves
        gate_up, down = ExpertLinear(*tensors[:4], 0.5), ExpertLinear(*tensors[4:], 0.75)
        options |= {"first_expert": self.first_expert, "activation": self.activation, "backend": backend}
        return expert_mlp(x, indices, weights, gate_up, down, **options)

    def dense(self, indices, leaves):
        """Every expert on every token, with merged LoRA weights, under plain autograd."""
        x, weights, *tensors = leaves

        def linear(inputs, expert, weight, bias, lora_a, lora_b, scale):
            weight = weight.chunk(self.experts)[expert]
            if lora_a is not None:
                weight = weight + scale * lora_b.chunk(self.experts)[expert] @ lora_a.chunk(self.experts)[expert]
            return F.linear(inputs, weight, None if bias is None else bias.chunk(self.experts)[expert])

        total = 0
        for expert in range(self.experts):
            gate, up = linear(x, expert, *tensors[:4], 0.5).chunk(2, 1)
            if self.activation:
                alpha, limit = self.activation
                hidden = F.silu(alpha * gate.clamp(max=limit)) / alpha * (up.clamp(-limit, limit) + 1)
            else:
                hidden = F.silu(gate) * up
            share = (weights * (indices == self.first_expert + expert)).sum(1, keepdim=True)
            total = total + share * linear(hidden, expert, *tensors[4:], 0.75)
        return total.to(x.dtype)


FULL = Problem(experts=3, all_experts=6, first_expert=2, top_k=3, biases=True, rank=3, activation=CLAMPED)


def copies(leaves, dtype=None):
    return [None if x is None else x.detach().to(dtype or x.dtype, copy=True).requires_grad_() for x in leaves]


def present(leaves):
    return [leaf for leaf in leaves if leaf is not None]


def with_gradients(out, leaves, incoming):
    return [out, *torch.autograd.grad(out, present(leaves), incoming.to(out.dtype))]


def check(problem, backend, device, change_indices=lambda indices: indices, **options):
    """Compares with fp64. In 16 bits, the dense form's own error in that dtype sets the bound."""
    indices, incoming, leaves = problem.draw(device)
    indices = change_indices(indices)
    results = with_gradients(problem.run(indices, leaves, backend, **options), leaves, incoming)
    wide = copies(leaves, torch.float64)
    exact = with_gradients(problem.dense(indices, wide), wide, incoming)
    plain = with_gradients(problem.dense(indices, leaves), leaves, incoming)
    for result, expected, rounded in zip(results, exact, plain, strict=True):
        assert result.shape == rounded.shape and result.dtype == rounded.dtype
        bound = 2e-6 * expected.norm() if problem.dtype == torch.float32 else 2 * (rounded - expected).norm()
        assert (result - expected).norm() <= bound
    with torch.no_grad():
        assert torch.equal(problem.run(indices, leaves, backend, **options), results[0])


@pytest.fixture(autouse=True)
def poisoned_buffers(monkeypatch):
    """Fills new buffers with huge values, so that a read of a spare row shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **kwargs):
        buffer = new_empty(*args, **kwargs)
        return buffer.fill_(torch.inf if buffer.is_floating_point() else torch.iinfo(buffer.dtype).max)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("problem", [Problem(), FULL], ids=["plain", "all options"])
def test_values_and_gradients(problem, dtype, backend, device):
    if (backend, dtype, device.type) == ("triton", torch.bfloat16, "cpu"):
        pytest.skip("Triton's interpreter multiplies bf16 wrongly")
    if dtype != torch.float32 and problem.activation:
        # Rounding moves a value across the clamp now and then, which would swamp the error of so few rows.
        problem = dataclasses.replace(problem, activation=ClampedGLU())
    check(dataclasses.replace(problem, dtype=dtype), backend, device)


@slow_backends
@pytest.mark.parametrize(
    "problem",
    [
        Problem(tokens=40, hidden=70, intermediate=45, experts=2, all_experts=2),
        Problem(tokens=70, hidden=64, intermediate=32, experts=2, all_experts=2),
        Problem(tokens=2, top_k=1, hidden=16, intermediate=8, experts=1, all_experts=1, rank=40),
    ],
    ids=["ragged tiles", "tall tiles", "high rank"],
)
def test_sizes_beyond_one_tile(problem, backend, device):
    check(problem, backend, device)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [4, 100, 5000], ids=["few rows", "some rows", "many rows"])
@pytest.mark.parametrize(("hidden", "intermediate"), [(2048, 768), (2880, 2880), (200, 45)])
@pytest.mark.parametrize("rank", [0, 16])
def test_every_tile_at_published_sizes(rank, hidden, intermediate, tokens, device):
    problem = Problem(tokens, 4, hidden, intermediate, 6, 8, 1, biases=bool(rank), rank=rank, dtype=torch.bfloat16)
    check(problem, "triton", device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("tokens", [0, 1, 9])
def test_the_reference_implementation_at_sizes_that_grouped_mm_takes(tokens, dtype, device):
    problem = dataclasses.replace(FULL, tokens=tokens, intermediate=16, rank=8, activation=None, dtype=dtype)
    check(problem, "torch", device, lambda indices: indices.where(indices != 3, 2))


def random_problem(seed):
    rng = random.Random(seed)
    all_experts = rng.randint(1, 6)
    experts = rng.randint(1, all_experts)
    return Problem(
        tokens=rng.choice([3, 7, 20]),
        top_k=rng.randint(1, all_experts),
        hidden=rng.randint(8, 40),
        intermediate=rng.randint(4, 40),
        experts=experts,
        all_experts=all_experts,
        first_expert=rng.randint(0, all_experts - experts),
        biases=rng.random() < 0.5,
        rank=rng.choice([0, 0, 2, 8]),
        activation=rng.choice([None, CLAMPED]),
        seed=seed,
    )


@pytest.mark.parametrize(("backend", "seeds"), [("torch", 20), pytest.param("triton", 2, marks=pytest.mark.slow)])
def test_random_problems(backend, seeds, device):
    for seed in range(seeds):
        check(random_problem(seed), backend, device, recompute=bool(seed % 2))


@backends
@pytest.mark.parametrize(
    "change",
    [
        lambda indices: torch.full_like(indices, 3),
        lambda indices: indices.where(indices != 3, -1).to(torch.int16),
        lambda indices: indices % 2,
    ],
    ids=["all on one expert", "an expert with no token", "no local pair"],
)
def test_uneven_routing(change, backend, device):
    check(dataclasses.replace(FULL, rank=0), backend, device, change)


@backends
def test_padding_rows_are_never_read(backend, device):
    problem = Problem()
    indices, incoming, leaves = problem.draw(device)
    indices[4] = -1
    expected = with_gradients(problem.run(indices, leaves, backend), leaves, incoming)
    for tensor in leaves[0], leaves[1], incoming:
        tensor.data[4] = torch.nan
    results = with_gradients(problem.run(indices, leaves, backend), leaves, incoming)
    assert all(map(torch.equal, results, expected))
    assert not results[0][4].any()


@slow_backends
@pytest.mark.parametrize("tokens", [0, 5])
def test_gradients_are_added_to_main_grad_and_announced(tokens, backend, device):
    """The optimizer counts the hooks of each parameter's accumulator, also for a rank with no tokens."""
    problem = dataclasses.replace(FULL, tokens=tokens, dtype=torch.float16)
    indices, incoming, leaves = problem.draw(device)
    parameters = leaves[2:]
    for parameter in parameters:
        parameter.grad_dtype = torch.float32
    expected = torch.autograd.grad(problem.run(indices, leaves, backend), parameters, incoming)
    announced = []
    accumulators = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
    for parameter, accumulator in zip(parameters, accumulators, strict=True):
        parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
        accumulator.register_hook(lambda *_: announced.append(True))

    checkpoint(problem.run, indices, leaves, backend, use_reentrant=False).backward(incoming)
    assert len(announced) == len(parameters)
    for parameter, gradient in zip(parameters, expected, strict=True):
        assert parameter.grad is None and torch.equal(parameter.main_grad, 1 + gradient)
        assert gradient.any() == (tokens > 0)
    assert leaves[0].grad.shape == (tokens, problem.hidden)


@backends
def test_max_pairs_bounds_the_buffers_and_never_drops_a_token_quietly(backend, device):
    problem = dataclasses.replace(FULL, rank=0, biases=False)
    indices, _, leaves = problem.draw(device)
    local = int(((indices >= 2) & (indices < 5)).sum())
    check(problem, backend, device, max_pairs=local)
    if backend == "torch":
        with pytest.raises(ValueError, match=f"chosen {local} times"):
            problem.run(indices, leaves, backend, max_pairs=local - 1)
    else:
        assert problem.run(indices, leaves, backend, max_pairs=local - 1).isnan().any(1).sum() == 1


@pytest.mark.parametrize("capacity", [1500, 200])
def test_both_sorts_agree(capacity, device, monkeypatch):
    indices = torch.randint(-1, 9, (500, 3), generator=torch.Generator().manual_seed(0)).to(device)
    in_one_launch = launch.sort_pairs(indices, 2, 3, capacity)
    monkeypatch.setattr(launch, "FEW_PAIRS", 0)
    in_torch = launch.sort_pairs(indices, 2, 3, capacity)
    used = in_torch.offsets[-1]
    assert torch.equal(in_one_launch.ids[:used], in_torch.ids[:used])
    assert all(map(torch.equal, in_one_launch.tensors[1:], in_torch.tensors[1:]))


def test_a_rank_with_few_of_the_experts_expects_few_rows(monkeypatch):
    chosen = []
    choose = launch._projection_tile
    monkeypatch.setattr(launch, "_projection_tile", lambda *given: chosen.append(choose(*given)) or chosen[-1])
    problem = dataclasses.replace(FULL, tokens=1000, dtype=torch.bfloat16)
    indices, _, leaves = problem.draw("meta")
    with no_syncs("meta"):
        problem.run(indices, leaves, "triton")
        assert min(tile.m for tile in chosen) > 16
        chosen.clear()
        problem.run(indices, leaves, "triton", all_experts=1024)
        assert {tile.m for tile in chosen} == {16}


@slow_backends
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_with_lora_match_transformers_under_peft(family, backend, device):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    experts, hidden, intermediate, rank = 3, 16, 12, 2
    is_gpt_oss = family == "gpt_oss"
    if is_gpt_oss:
        sizes = {"num_local_experts": experts, "intermediate_size": intermediate, "swiglu_limit": 2.0}
        module = GptOssExperts(transformers.GptOssConfig(hidden_size=hidden, **sizes))
    else:
        sizes = {"num_experts": experts, "moe_intermediate_size": intermediate}
        module = Qwen3MoeExperts(transformers.Qwen3MoeConfig(hidden_size=hidden, **sizes))
    module.config._experts_implementation = "eager"
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=rank, lora_alpha=3, target_modules=[], target_parameters=targets)
    model = peft.inject_adapter_in_model(config, torch.nn.ModuleDict({"experts": module})).to(device)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.3)
    wrappers = {wrapper.parameter_name: wrapper for wrapper in (model.experts, model.experts.base_layer)}

    def stacked(tensor, name):
        """From `[experts, out, ...]`. gpt-oss interleaves its gate and up rows."""
        if is_gpt_oss and name == "gate_up_proj":
            tensor = torch.cat((tensor[:, ::2], tensor[:, 1::2]), 1)
        return tensor.flatten(0, 1).contiguous()

    def convert(name):
        weight = getattr(module, name).mT if is_gpt_oss else getattr(module, name)
        bias = stacked(getattr(module, f"{name}_bias"), name) if is_gpt_oss else None
        lora_b = wrappers[name].lora_B.default.weight.view(-1, rank, experts).permute(2, 0, 1)
        lora_a = wrappers[name].lora_A.default.weight
        return ExpertLinear(stacked(weight, name), bias, lora_a, stacked(lora_b, name), 3 / rank)

    x, incoming = torch.randn(2, 7, hidden, device=device)
    weights, indices = torch.rand(7, experts, device=device).topk(2)
    leaves = [x.requires_grad_(), weights.requires_grad_(), *(p for p in model.parameters() if p.requires_grad)]
    assert len(leaves) == 6
    expected = with_gradients(model.experts(x, indices, weights), leaves, incoming)
    activation = ClampedGLU(module.alpha, module.limit) if is_gpt_oss else None
    layers = convert("gate_up_proj"), convert("down_proj")
    out = expert_mlp(x, indices, weights, *layers, activation=activation, backend=backend)
    torch.testing.assert_close(with_gradients(out, leaves, incoming), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("tokens", [8, 4096])
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_neither_pass_waits_for_the_device(tokens, device):
    problem = dataclasses.replace(FULL, tokens=tokens, dtype=torch.bfloat16)
    indices, incoming, leaves = problem.draw(device)
    with no_syncs(device):
        problem.run(indices, leaves, "triton").backward(incoming)
    assert all(leaf.grad.shape == leaf.shape for leaf in leaves)


def test_the_reference_implementation_runs_on_the_meta_device():
    problem = dataclasses.replace(FULL, dtype=torch.bfloat16)
    indices, incoming, leaves = problem.draw("meta")
    results = with_gradients(problem.run(indices, leaves, "torch"), leaves, incoming)
    assert [result.shape for result in results] == [tensor.shape for tensor in (incoming, *leaves)]


def test_frozen_tensors_cost_no_gradient():
    indices, incoming, leaves = FULL.draw("meta")
    for tensor in leaves[2:4] + leaves[6:8]:
        tensor.requires_grad_(False)
    with record_launches() as launches:
        FULL.run(indices, leaves, "triton").backward(incoming)
    totals = [each.arguments["Total"].shape for each in launches if "Total" in each.arguments]
    assert sorted(totals) == sorted(tensor.shape for tensor in leaves[4:6] + leaves[8:])


@pytest.mark.parametrize(("options", "rows"), [({}, 27), ({"max_pairs": 20}, 20), ({"recompute": True}, 0)])
def test_only_the_inputs_and_the_gates_input_are_saved(options, rows):
    indices, _, leaves = FULL.draw("meta")
    with record_launches():
        out = FULL.run(indices, leaves, "triton", **options)
    saved = sum(tensor.numel() for tensor in present(out.grad_fn.saved_tensors) if tensor.is_floating_point())
    assert saved == leaves[0].numel() + leaves[1].numel() + rows * 2 * FULL.intermediate


@torch.no_grad()
def test_a_decode_step_can_be_replayed_with_other_routes(device):
    problem = Problem(tokens=2, experts=4, all_experts=4)
    _, _, (x, _, *tensors) = problem.draw(device)
    logits, out = torch.zeros(2, 4, device=device), torch.zeros_like(x)

    def step():
        indices, weights = route(logits, RoutingRule(2), backend="triton")
        out.copy_(problem.run(indices, [x, weights, *tensors], "triton"))

    first = Trace(step)
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
    logits.copy_(torch.tensor([[0, 1, 2, 3], [2, 0, 0, 1]]))
    if device.type == "cuda":
        graph.replay()
    else:
        assert Trace(step).calls == first.calls
    indices, weights = route(logits, RoutingRule(2), backend="torch")
    torch.testing.assert_close(out, problem.dense(indices, [x, weights, *tensors]))


@pytest.mark.gpu
def test_both_passes_repeat_bit_for_bit(device):
    problem = dataclasses.replace(FULL, tokens=5000, hidden=512, intermediate=256, dtype=torch.bfloat16)
    indices, incoming, leaves = problem.draw(device)
    first, second = (with_gradients(problem.run(indices, leaves, "triton"), leaves, incoming) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("position", "spoil", "message"),
    [
        (0, lambda x: x.double(), "x must be fp32, bf16 or fp16"),
        (0, lambda x: x[1:], r"indices must be integers \[8, top_k\]"),
        (1, lambda x: x.half(), "weights must be float32"),
        (2, lambda x: x[1:], r"gate_up.weight must be torch.float32 \[78, 24\]"),
        (2, lambda x: x.T.contiguous().T, "gate_up.weight must be contiguous"),
        (3, lambda x: x.view(3, -1), r"gate_up.bias must be torch.float32 \[78\]"),
        (4, lambda x: None, "both lora_a and lora_b"),
        (6, lambda x: x[1:], r"down.weight must be \[experts \* 24"),
        (8, lambda x: x.half(), "down.lora_a must be torch.float32"),
    ],
)
def test_bad_operands_are_refused(position, spoil, message):
    indices, _, leaves = FULL.draw("cpu")
    leaves[position] = spoil(leaves[position])
    with pytest.raises(ValueError, match=message):
        FULL.run(indices, leaves, "torch")
