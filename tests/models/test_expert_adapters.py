"""LoRA on attention and experts, against the real peft in both directions."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from mpt import Actor, Layout, ParallelConfig, UsageError
from mpt.config.generation import SamplingConfig
from mpt.generation.engine import Engine
from tests.models.oracle import IDS, Job, hf_gradients
from tests.models.test_tuning import CLOSE, export, load_hf, random_adapter
from tests.ranks import rank_device, run_ranks
from tests.tiny import MOE_ARCHITECTURES, save_model
from tests.training.recording import assert_gradients_close

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ADAPTERS = {
    "both parameters": ("gpt_oss", {"target_modules": ["q_proj", "o_proj"], "target_parameters": FUSED}),
    "gate and up": ("mixtral", {"target_modules": ["v_proj"], "target_parameters": FUSED[:1]}),
    "down in one layer": ("qwen3_moe", {"target_modules": [], "target_parameters": [f"1.{FUSED[1]}"]}),
    # PEFT turns these into the fused parameters, with twice the rank for gate and up.
    "names of modules": ("glm4_moe", {"target_modules": ["k_proj", "gate_proj", "up_proj", "down_proj"]}),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expert_adapters")
    for family in MOE_ARCHITECTURES:
        save_model(folder / family, family)
    for name, (family, options) in ADAPTERS.items():
        random_adapter(family, **options).save_pretrained(folder / name)
    return folder


def peft_gradients(hf):
    gradients = hf_gradients(hf)
    return {name.removeprefix("base_model.model.").replace(".default", ""): each for name, each in gradients.items()}


def assert_exports(job, base, folder):
    """The merged model and the adapter give the trained logits in transformers, and the adapter does in mpt."""
    trained = job.role(IDS)
    exported = export(job, folder)
    adapted = peft.PeftModel.from_pretrained(load_hf(base), exported / "adapter")
    assert (
        peft.get_peft_model_state_dict(adapted).keys()
        == load_file(exported / "adapter/adapter_model.safetensors").keys()
    )
    for model in (load_hf(exported), adapted):
        torch.testing.assert_close(model(IDS).logits, trained, **CLOSE)
    torch.testing.assert_close(Job(base, lora__path=exported / "adapter").role(IDS), trained, rtol=0, atol=0)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_imported_adapter_trains_and_exports_as_in_peft(root, tmp_path, name):
    family, options = ADAPTERS[name]
    hf = random_adapter(family, **options).eval()
    job = Job(root / family, lora__path=root / name, train__recompute=True)
    assert_gradients_close(job.hf_named(job.gradients()), peft_gradients(hf))
    job.train_step()
    assert_exports(job, root / family, tmp_path)


@pytest.mark.parametrize(
    ("family", "changes", "adapted"),
    [
        ("gpt_oss", {}, "q_proj k_proj v_proj o_proj gate_up_proj down_proj"),
        ("mixtral", {"lora__targets": ["w1", "w3"]}, "gate_up_proj"),
        ("glm4_moe", {"model__num_layers_unfrozen": 1, "lora__targets": ["down_proj"]}, "down_proj"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_new_adapter_starts_at_the_base_and_exports(root, tmp_path, family, changes, adapted):
    job = Job(root / family, lora__rank=2, **changes)
    start = load_hf(root / family)(IDS).logits
    torch.testing.assert_close(job.role(IDS), start, **CLOSE)
    job.train_step()
    assert (job.role(IDS) - start).abs().max() > 1e-3
    torch.testing.assert_close(Actor(job.loader.reference(job.role, job.loader.origin))(IDS), start, **CLOSE)
    assert_exports(job, root / family, tmp_path)
    fields = json.loads((tmp_path / "hf/adapter/adapter_config.json").read_text())
    targets = fields["target_modules"] + fields["target_parameters"]
    assert {target.rpartition(".")[2] for target in targets} == set(adapted.split())


def observe_sharded(root):
    layout, seen = Layout.create(ParallelConfig(tp=2, pp=2), rank_device()), {}
    for name, (family, _) in ADAPTERS.items():
        job = Job(root / family, layout, lora__path=root / name)
        (greedy,) = Engine(job.model).generate(
            [IDS[0].tolist()], SamplingConfig(4, temperature=0, ignore_eos=True), [0]
        )
        seen[name] = job.hf_named(job.gradients()), greedy.tokens
    return seen


@pytest.mark.slow
def test_sharded_adapters_give_pefts_gradients_and_tokens(root):
    for name, (gradients, tokens) in run_ranks(4, observe_sharded, root)[0].items():
        hf = random_adapter(ADAPTERS[name][0], **ADAPTERS[name][1]).eval()
        assert_gradients_close(gradients, peft_gradients(hf))
        assert tokens == hf(torch.tensor([IDS[0].tolist() + tokens])).logits[0, -5:-1].argmax(1).tolist()


def test_what_cannot_be_adapted_is_refused(root, tmp_path):
    with pytest.raises(UsageError, match="only one of the experts' gate and up"):
        Job(root / "qwen3_moe", lora__rank=2, lora__targets=["up_proj"])
    random_adapter("qwen3_moe").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="adapts the router"):
        Job(root / "qwen3_moe", lora__path=tmp_path)
    factor = "base_model.model.model.layers.0.mlp.experts.0.up_proj.lora_A.weight"
    save_file({factor: torch.ones(3, 32)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(UsageError, match="each expert by itself"):
        Job(root / "qwen3_moe", lora__path=tmp_path)
