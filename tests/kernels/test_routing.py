import dataclasses
import random

import pytest
import torch
import transformers
from transformers.models.glm4_moe.modeling_glm4_moe import Glm4MoeTopkRouter
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssTopKRouter
from transformers.models.mixtral.modeling_mixtral import MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeTopKRouter

from mpt_kernels import RoutingRule, choose_experts, route, weigh_experts
from tests.gpu_path.host_syncs import no_syncs
from tests.kernels.backends import BACKENDS

# The interpreter warns about infinities that are meant, and about lanes that are masked out.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
backends = pytest.mark.parametrize("backend", BACKENDS)

RULES = {
    "qwen3_moe": RoutingRule(3),
    "qwen3_moe, not normalised": RoutingRule(3, normalize=False),
    "mixtral": RoutingRule(2),
    "gpt_oss": RoutingRule(4),
    "glm4_moe": RoutingRule(3, "sigmoid", scale=2.5),
    "glm4_moe, groups": RoutingRule(5, "sigmoid", scale=2.5, groups=6, top_groups=2),
    "glm4_moe, not normalised": RoutingRule(3, "sigmoid", normalize=False, groups=3),
}
EXPERTS = 18


def transformers_router(name, rule):
    sizes = {"hidden_size": 8, "num_experts_per_tok": rule.top_k}
    if name.startswith("qwen3_moe"):
        config = transformers.Qwen3MoeConfig(num_experts=EXPERTS, norm_topk_prob=rule.normalize, **sizes)
        return Qwen3MoeTopKRouter(config)
    if name == "mixtral":
        return MixtralTopKRouter(transformers.MixtralConfig(num_local_experts=EXPERTS, **sizes))
    if name == "gpt_oss":
        return GptOssTopKRouter(transformers.GptOssConfig(num_local_experts=EXPERTS, **sizes))
    choice = {"n_group": rule.groups, "topk_group": rule.top_groups, "routed_scaling_factor": rule.scale}
    config = transformers.Glm4MoeConfig(n_routed_experts=EXPERTS, norm_topk_prob=rule.normalize, **choice, **sizes)
    return Glm4MoeTopkRouter(config)


def by_expert(indices, weights):
    return weights.new_zeros(len(weights), EXPERTS).scatter(1, indices.long(), weights)


@backends
@pytest.mark.parametrize("name", RULES)
def test_routing_matches_transformers(name, backend, device):
    torch.manual_seed(0)
    rule = RULES[name]
    router = transformers_router(name, rule).to(device)
    for tensor in router.state_dict().values():
        tensor.normal_(std=0.5)
    logits, expected_weights, expected_indices = router(torch.randn(11, 8, device=device))
    bias = getattr(router, "e_score_correction_bias", None)

    indices, weights = route(logits, rule, bias=bias, backend=backend)
    assert indices.dtype == torch.int32
    results = by_expert(indices, weights), by_expert(expected_indices, expected_weights)
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)
    incoming = torch.randn_like(logits)
    gradients = [torch.autograd.grad(result, logits, incoming)[0] for result in results]
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-5)
    assert torch.equal(choose_experts(logits, rule, bias=bias, backend=backend), indices)
    assert torch.equal(weigh_experts(logits, indices, rule, backend=backend), weights)


@backends
@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_replayed_experts_are_weighed_as_in_fp64(scoring, normalize, backend, device):
    torch.manual_seed(0)
    rule = RoutingRule(3, scoring, normalize, scale=1.5)
    logits = torch.randn(5, 7, device=device)
    if scoring == "softmax":
        logits[0, 6] = 150  # The replayed experts' probabilities underflow in fp32.
    logits.requires_grad_()
    indices = torch.tensor([[0, 1, 2], [6, -1, 3], [-1, -1, -1], [4, 4, 0], [5, 2, 1]], dtype=torch.int16).to(device)
    weights = weigh_experts(logits, indices, rule, backend=backend)

    scores = logits.double().softmax(1) if scoring == "softmax" else logits.double().sigmoid()
    expected = scores.gather(1, indices.long().clamp(min=0)) * (indices >= 0)
    if normalize:
        expected = expected / expected.sum(1, keepdim=True).clamp(min=1e-100)
    results = weights, (1.5 * expected).float()
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)
    incoming = torch.randn_like(weights)
    torch.testing.assert_close(*(torch.autograd.grad(x, logits, incoming)[0] for x in results), atol=1e-6, rtol=1e-5)


@backends
def test_ties_go_to_the_lower_index(backend, device):
    logits = torch.tensor([[0.0] * 6, [0, 1, 0, 1, 0, 2]], device=device)
    assert choose_experts(logits, RoutingRule(3), backend=backend).tolist() == [[0, 1, 2], [5, 1, 3]]
    grouped = RoutingRule(3, "sigmoid", groups=3, top_groups=2)
    assert choose_experts(logits, grouped, backend=backend).tolist() == [[0, 1, 2], [5, 1, 0]]


@pytest.mark.parametrize("seed", range(6))
def test_the_backends_choose_alike_among_many_ties(seed, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    groups, members = rng.randint(1, 5), rng.randint(2, 9)
    top_groups = rng.randint(1, groups)
    rule = RoutingRule(rng.randint(1, min(6, top_groups * members)))
    if seed % 2:
        rule = dataclasses.replace(rule, scoring="sigmoid", groups=groups, top_groups=top_groups)
    logits = torch.randint(3, (rng.randint(1, 9), groups * members), device=device).float()
    assert torch.equal(*(choose_experts(logits, rule, backend=backend) for backend in BACKENDS))


@backends
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe, groups"])
def test_logits_that_are_not_finite_still_give_valid_experts(name, backend, device):
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf], device=device)[:, None].repeat(1, EXPERTS)
    indices, weights = route(logits, RULES[name], backend=backend)
    for row in indices.tolist():
        assert len(set(row) & set(range(EXPERTS))) == RULES[name].top_k
    assert weights[0].isnan().all()


@backends
def test_no_tokens(backend, device):
    logits = torch.zeros(0, EXPERTS, device=device, requires_grad=True)
    indices, weights = route(logits, RULES["glm4_moe, groups"], backend=backend)
    weights.sum().backward()
    assert indices.shape == weights.shape == (0, 5) and logits.grad.shape == logits.shape


def test_an_index_past_the_last_expert_gives_nan(device):
    indices = torch.tensor([[0, 4], [0, 3]], device=device)
    weights = weigh_experts(torch.zeros(2, 4, device=device), indices, RoutingRule(2), backend="triton")
    assert weights.isnan().any(1).tolist() == [True, False]


@backends
def test_routing_never_waits_for_the_device(backend):
    logits = torch.empty(64, EXPERTS, device="meta", requires_grad=True)
    with no_syncs("meta") as launches:
        _, weights = route(logits, RULES["glm4_moe, groups"], bias=logits[0].detach(), backend=backend)
        assert len(launches) == (backend == "triton")
        weights.sum().backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: RoutingRule(0), "top_k must be at least 1"),
        (lambda x: RoutingRule(1, "tanh"), "Unknown scoring"),
        (lambda x: RoutingRule(1, groups=2), "needs sigmoid"),
        (lambda x: RoutingRule(1, "sigmoid", groups=2, top_groups=3), "top_groups must be"),
        (lambda x: route(x, RoutingRule(7)), "only 6 experts"),
        (lambda x: route(x, RoutingRule(3, "sigmoid", groups=3)), "only 2 experts"),
        (lambda x: route(x, RoutingRule(1, "sigmoid", groups=4)), "equal groups"),
        (lambda x: route(x.bfloat16(), RoutingRule(1)), "must be float32"),
        (lambda x: route(x, RoutingRule(1), bias=x[0]), "needs sigmoid"),
        (lambda x: route(x, RoutingRule(1, "sigmoid"), bias=x[0].half()), "bias must be float32"),
        (lambda x: weigh_experts(x, x.long(), RoutingRule(2)), r"integers \[2, 2\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(2, 6))
