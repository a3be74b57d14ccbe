"""What mpt writes gives the same logits and tokens in transformers 4.57 as in the installed transformers 5."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from mpt import Actor, RewardModel
from mpt.checkpoint.export import export_checkpoint
from mpt.data.tokenizer import Tokenizer
from tests.data.sentencepieces import train_sentencepiece
from tests.models.oracle import IDS, Job
from tests.models.test_families import CASES, HYBRID_CASES, rope
from tests.tiny import CHAT_TEMPLATE, make_tokenizer, save_model
from tests.transformers_4 import run_in_transformers_4

pytestmark = [pytest.mark.hub, pytest.mark.slow]

THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}
# transformers 4 has no Qwen3.5.
MODELS = {name: case for name, case in CASES.items() if name not in HYBRID_CASES} | {
    "gemma3_text": ("gemma3_text", {}),
    "llama": ("llama", THETA),
    "mistral": ("mistral", THETA),
    "qwen2": ("qwen2", THETA),
    "qwen3": ("qwen3", rope("yarn", original_max_position_embeddings=96)),
    # transformers 4 reads no limit from the config, and always uses the published one.
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 7.0}),
    "linear": ("llama", rope("linear")),
    "dynamic": ("llama", rope("dynamic")),
    "llama3": ("llama", rope("llama3", original_max_position_embeddings=24, low_freq_factor=1.0, high_freq_factor=4.0)),
    "untied": ("gpt2", {"tie_word_embeddings": False}),
    "mixed windows": ("mistral", {"layer_types": ["sliding_attention", "full_attention", "full_attention"]}),
}
TEXTS = ["my café box", " two  spaces\n\ttab 123 ", "<|endoftext|>a</s> b<eos>c<tool>d<image> e", ""]
CHAT = [{"role": "user", "content": "why?"}, {"role": "assistant", "content": " so"}]

# Both versions run this.
OBSERVE = """
import json, pathlib, sys
import torch, transformers

def observe_model(folder, ids):
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    is_classifier = architecture.endswith("Classification")
    auto = transformers.AutoModelForSequenceClassification if is_classifier else transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    return {"dtype": str(model.dtype), "logits": model.float()(torch.tensor(ids)).logits.tolist()}

def observe_tokenizer(hf, texts, chat):
    encoded = [dict(hf(text)) for text in texts]
    return {
        "encoded": encoded,
        "decoded": [hf.decode(each["input_ids"], skip) for each in encoded for skip in (False, True)],
        "chat": hf.chat_template and hf.apply_chat_template(chat, return_dict=True)["input_ids"],
        "special": [hf.bos_token_id, hf.eos_token_id, hf.pad_token_id, sorted(hf.all_special_ids)],
        "size": len(hf),
        "padding_side": hf.padding_side,
    }

if __name__ == "__main__":
    root, (ids, texts, chat) = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
    load = transformers.AutoTokenizer.from_pretrained
    print(json.dumps({
        "models": {each.name: observe_model(each, ids) for each in root.glob("models/*")},
        "tokenizers": {each.name: observe_tokenizer(load(each), texts, chat) for each in root.glob("tokenizers/*")},
        "slow": transformers.GPT2Tokenizer.from_pretrained(root / "tokenizers/gpt2").encode(texts[0]),
    }))
"""
exec(OBSERVE, observers := {"__name__": "observers"})
TOKENIZERS = ("tiny", "gpt2", "prefix space", "smollm2", "qwen2", "named", "llama", "unigram file", "bpe file")


def make_tokenizers(folder):
    load = transformers.AutoTokenizer.from_pretrained
    named = make_tokenizer()
    named.save_pretrained(folder / "named")
    named = load(folder / "named", extra_special_tokens={"image_token": "<image>"})
    named.add_special_tokens({"extra_special_tokens": ["<tool>"]})
    named.chat_template = {"default": "{{ image_token }}" + CHAT_TEMPLATE, "tool_use": "unused"}
    train_sentencepiece(folder / "llama", "bpe")
    llama = transformers.LlamaTokenizer.from_pretrained(folder / "llama", add_bos_token=True)
    llama.add_tokens(["<tool>"])
    return {
        "tiny": make_tokenizer(),
        "gpt2": load("openai-community/gpt2"),
        "prefix space": load("openai-community/gpt2", add_prefix_space=True, add_bos_token=True),
        "smollm2": load("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "qwen2": transformers.Qwen2Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "named": named,
        "llama": llama,
        **{f"{kind} file": Tokenizer.load(train_sentencepiece(folder / kind, kind)).hf for kind in ("unigram", "bpe")},
    }


def restore_published_vision_names(file):
    """transformers 5 saves the vision tower under names that version 4 does not know."""
    tensors = load_file(file).items()
    save_file({name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in tensors}, file)


def export_after_a_step(job, folder, target):
    job.train_step()
    job.save_checkpoint(folder)
    export_checkpoint(folder, target)
    return job.role(IDS)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder, what mpt's own models and tokenizers give, and what transformers 4 gives."""
    root, logits = tmp_path_factory.mktemp("portable"), {}
    for name, (family, fields) in MODELS.items():
        save_model(root / name, family, **fields)
        if family == "gemma3":
            restore_published_vision_names(root / name / "model.safetensors")
        actor = Actor.from_pretrained(root / name)
        actor.save_pretrained(root / "models" / name)
        logits[name] = actor(IDS)
    jobs = {"lora": Job(root / "qwen2", lora__rank=2), "reward": Job(root / "qwen3", role=RewardModel)}
    for name, job in jobs.items():
        logits[name] = export_after_a_step(job, root / f"{name} checkpoint", root / "models" / name)
    Actor.from_pretrained(root / "llama", dtype=torch.bfloat16).save_pretrained(root / "models" / "bf16")
    tokenizers = make_tokenizers(root / "sources")
    for name, hf in tokenizers.items():
        Tokenizer(hf).save(root / "tokenizers" / name)
    for name, job in jobs.items():
        (root / "tokenizers" / name).symlink_to(root / "models" / name)
        tokenizers[name] = job.loader.tokenizer.hf if name == "lora" else Tokenizer.load(root / "models" / name).hf
    printed = run_in_transformers_4(OBSERVE, root, json.dumps([IDS.tolist(), TEXTS, CHAT]))
    return root, logits, tokenizers, json.loads(printed)


@pytest.mark.parametrize("name", [*MODELS, "lora", "reward"])
def test_the_logits_are_mpts_in_both_versions(written, name):
    root, logits, _, old = written
    for seen in (old["models"][name], observers["observe_model"](root / "models" / name, IDS.tolist())):
        torch.testing.assert_close(torch.tensor(seen["logits"]).squeeze(1), logits[name], rtol=1e-4, atol=2e-5)


def test_the_type_of_the_weights_is_read(written):
    models = written[-1]["models"]
    assert (models["bf16"]["dtype"], models["llama"]["dtype"]) == ("torch.bfloat16", "torch.float32")


@pytest.mark.parametrize("name", [*TOKENIZERS, "lora", "reward"])
def test_the_tokens_are_mpts_in_both_versions(written, name):
    root, _, tokenizers, old = written
    expected = observers["observe_tokenizer"](tokenizers[name], TEXTS, CHAT)
    new = observers["observe_tokenizer"](Tokenizer.load(root / "tokenizers" / name).hf, TEXTS, CHAT)
    assert old["tokenizers"][name] == new
    if name.endswith("file"):  # transformers' wrapper of the sentencepiece library decodes bytes wrongly.
        expected["decoded"] = new["decoded"]
    assert new == expected


def test_slow_tokenizers_find_their_files(written):
    root, _, tokenizers, old = written
    assert old["slow"] == tokenizers["gpt2"].encode(TEXTS[0])
    assert (root / "tokenizers/llama/tokenizer.model").read_bytes() == (
        root / "sources/llama/tokenizer.model"
    ).read_bytes()
