"""One update with replayed routes or with the load-balancing loss, against transformers and on other layouts."""

import numpy as np
import pytest
import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from mpt import Layout, ParallelConfig, UsageError
from mpt.data.routes import NO_ROUTE, share_prompt_routes
from mpt.data.schedule import Lengths
from mpt.models.layers import RouterSpec
from mpt.models.scoring import Microbatch, plan_schedule
from mpt.training.experts import routed_update
from mpt_kernels.routing import RoutingRule
from tests.models.oracle import Job, make_samples, objective, token_weights
from tests.ranks import rank_device, run_ranks
from tests.routing.oracle import EXPERTS, LAYERS, TOP_K, ForcedModel, chains, random_routes
from tests.supervised.runs import COMPLETIONS, make_tokens, make_trainer, watch_gradients, write_rows
from tests.tiny import save_model
from tests.training.recording import assert_gradients_close
from tests.training.trees import random_trees

COEF = 3.0
CASES = {"replay": {"replays": True}, "no replay": {"replays": False}, "balancing": {"balancing_coef": COEF}}


def samples_of(case):
    """Groups that share prompts. In RL they are trees, with random routes and some rows that have none."""
    if case == "balancing":
        return make_samples()
    rng = np.random.default_rng(0)
    samples = [sample for sample in random_trees(1, vocabulary=101) if sample.loss_mask.any()]
    for sample in samples:
        sample.prompt_routes = random_routes(rng, len(sample.prompt_ids) - 1)
        sample.routes = random_routes(rng, len(sample.completion_ids))
        sample.routes[rng.random(sample.routes.shape[:2]) < 0.1] = NO_ROUTE
    share_prompt_routes(samples)
    return samples


def update(path, case, tokens, layout=None, **changes):
    """The gradients under transformers' names, and the routing metrics."""
    job = Job(path, layout, **changes)
    layout, samples, gradients = job.layout, samples_of(case), watch_gradients(job)
    schedule = plan_schedule(Lengths.of(samples), job.model.config, layout, tokens)
    microbatches = [Microbatch([samples[i] for i in each], layout) for each in schedule.microbatches(layout.dp.rank)]
    metrics = routed_update(job.learner, microbatches, objective, 1, **CASES[case])
    return job.hf_named(gradients[0]), {name: value for name, value in metrics.items() if name.startswith("moe/")}


def expected_update(model, case):
    loss, router_logits, recorded, counts = 0, [], [], []
    for chain in (chain for sample in samples_of(case) for chain in chains(sample)):
        result = model(chain.inputs, chain.routes if case == "replay" else None)
        targets = torch.tensor(chain.targets)
        logprobs = result.logits.log_softmax(1).gather(1, targets[:, None])[:, 0]
        loss += (logprobs * token_weights(targets))[chain.is_new & chain.is_trained].sum()
        router_logits.append(result.router_logits)
        recorded.append(chain.routes)
        counts.append(chain.is_new[:, None].repeat(LAYERS, 1))
        if case != "balancing":
            counts[-1][:, -1] &= chain.is_trained
    router_logits, recorded, counts = torch.cat(router_logits), np.concatenate(recorded), np.concatenate(counts)
    own = router_logits.topk(TOP_K).indices.numpy()
    used = np.where(recorded < 0, own, recorded) if case == "replay" else own
    loads = [np.bincount(used[counts[:, layer], layer].ravel(), minlength=EXPERTS) for layer in range(LAYERS)]
    metrics = {"moe/load_imbalance": np.mean([load.max() / load.mean() for load in loads])}
    if case == "balancing":
        balancing = sum(load_balancing_loss_func((each,), EXPERTS, TOP_K) for each in router_logits.unbind(1)) / LAYERS
        metrics["moe/load_balancing_loss"] = balancing.item()
        loss += COEF * balancing
    else:
        differs = (np.sort(own) != np.sort(recorded)).any(2)
        metrics["moe/route_mismatch"] = differs[counts & (recorded[..., 0] >= 0)].mean()
    return model.gradients(loss), metrics


@pytest.fixture(scope="module")
def expected(path):
    model = ForcedModel(path)
    return {case: expected_update(model, case) for case in CASES}


def assert_same_update(actual, expected):
    assert_gradients_close(actual[0], expected[0])
    assert actual[1] == pytest.approx(expected[1], rel=1e-5)


@pytest.mark.parametrize(("tokens", "recompute"), [(1, False), (999, True)])
@pytest.mark.parametrize("case", CASES)
def test_an_update_equals_transformers(path, expected, case, tokens, recompute):
    assert_same_update(update(path, case, tokens, train__recompute=recompute), expected[case])


def test_replay_changes_the_routers_gradients(expected):
    forced, own = (expected[case][0]["model.layers.2.mlp.gate.weight"] for case in ("replay", "no replay"))
    assert (forced - own).norm() > 0.5 * own.norm() > 0


def updates_on_layouts(path, layouts):
    results = []
    for parallel in layouts:
        layout = Layout.create(parallel, rank_device())
        for case in ("replay", "balancing"):
            results.append((case, update(path, case, 24, layout, train__recompute=parallel.tp > 1)))
    return results


@pytest.mark.slow
def test_any_layout_equals_transformers(path, expected):
    layouts = [ParallelConfig(tp=2, pp=2), ParallelConfig(pp=2, virtual_stages=2, ep=2)]
    for case, actual in run_ranks(4, updates_on_layouts, path, layouts)[0]:
        assert_same_update(actual, expected[case])


def test_sigmoid_scores_are_normalised_for_the_balancing_loss():
    router = RouterSpec(4, EXPERTS, RoutingRule(TOP_K, "sigmoid")).build(Layout(), torch.float32, "torch")
    logits = torch.randn(3, EXPERTS, generator=torch.Generator().manual_seed(0)) + torch.tensor([[0], [9], [-120]])
    scores = logits.double().sigmoid()
    torch.testing.assert_close(router.probabilities(logits), (scores / scores.sum(1, keepdim=True)).float())


def test_pretraining_balances_by_default_and_sft_on_request(tmp_path):
    path = save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1, router_aux_loss_coef=0.5)
    common = {"model.path": path, "train.batch_size": 4, "train.precision": "fp32"}
    sft = common | {"data.train": write_rows(tmp_path / "rows.jsonl", COMPLETIONS)}
    pretrain = common | {"data.train": make_tokens(tmp_path / "tokens", path), "data.sequence_length": 16}

    def router_gradient(job, settings, **train):
        trainer = make_trainer(job, settings | {f"train.{key}": value for key, value in train.items()})
        gradients = watch_gradients(trainer)
        trainer.train_step()
        return gradients[0]["layers.0.mlp.router.weight"]

    for job, settings, default in (("pretrain", pretrain, 0.5), ("sft", sft, 0.0)):
        by_coef = {coef: router_gradient(job, settings, load_balancing_coef=coef) for coef in (0.0, 0.5)}
        assert not torch.allclose(*by_coef.values(), atol=1e-3)
        assert router_gradient(job, settings).equal(by_coef[default])

    with pytest.raises(UsageError, match="no effect on a model without experts"):
        router_gradient("sft", sft | {"model.path": save_model(tmp_path / "dense")}, load_balancing_coef=0.1)
