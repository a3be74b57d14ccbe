"""Folders whose tokenizer is not a tokenizer.json."""

import json
import random
import tomllib
from pathlib import Path

import pytest
import sentencepiece

from mpt.data.tokenizer import Tokenizer
from tests.data.sentencepieces import train_sentencepiece
from tests.other_packages import run_with
from tests.tiny import VOCAB, save_model

MISTRAL_COMMON = (
    "mistral-common==1.13.*",
    *("jsonschema", "jsonschema-specifications", "pycountry", "pydantic-extra-types", "referencing", "rpds-py"),
    "tiktoken",
)
TEKKEN = """
import base64, json, pathlib, sys
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from mpt.data.tokenizer import Tokenizer

# The published file, with only its first tokens.
published = json.loads((MistralTokenizer._data_path() / "tekken_240718.json").read_text())
published["config"] |= {"default_vocab_size": 4000, "num_vocab_tokens": 3000}
published["vocab"] = published["vocab"][:3000]
root, text = pathlib.Path(sys.argv[1]), "The film  was 123 café\\n\\nGood"
chat = [{"role": "user", "content": text}]

def check(folder):
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    (folder / "tekken.json").write_text(json.dumps(published))
    theirs, ours = MistralTokenizer.from_file(folder / "tekken.json"), Tokenizer.load(folder)
    assert ours.hf.is_fast and ours.eos_id == 2
    assert ours.with_bos(ours.text_to_ids(text)) == theirs.instruct_tokenizer.tokenizer.encode(text, True, False)
    expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens
    assert ours.hf.apply_chat_template(chat)["input_ids"] == expected
    return ours

check(root).save(root / "with tokenizer.json")
check(root / "with tokenizer.json")
print("checked")
"""


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize("model_type", [None, "llama", "gpt2"])
def test_a_folder_with_only_a_sentencepiece_model_matches_that_library(tmp_path, kind, model_type):
    library = sentencepiece.SentencePieceProcessor(model_file=str(train_sentencepiece(tmp_path, kind)))
    if model_type:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    tokenizer, rng = Tokenizer.load(tmp_path), random.Random(0)
    texts = ["".join(rng.choices([*"ack  \n.é漢", " my", "box"], k=rng.randint(1, 12))) for _ in range(200)]
    assert tokenizer.encode_batch(texts) == library.encode(texts)
    assert tokenizer.hf.is_fast and (tokenizer.eos_id, tokenizer.vocab_size) == (library.eos_id(), len(library))


def test_a_plain_install_can_convert_a_sentencepiece_model():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert {"sentencepiece", "protobuf"} <= set(project["dependencies"])


def test_a_saved_sentencepiece_backend_loads_as_a_fast_tokenizer(tmp_path):
    slow = Tokenizer.load(train_sentencepiece(tmp_path / "source", "bpe")).hf
    slow.save_pretrained(tmp_path / "saved")
    tokenizer = Tokenizer.load(tmp_path / "saved")
    assert tokenizer.hf.is_fast and tokenizer.hf.encode("my box</s>") == slow.encode("my box</s>")


@pytest.mark.hub
@pytest.mark.slow
def test_tekken_matches_mistral_common_where_that_is_installed(tmp_path):
    assert run_with(MISTRAL_COMMON, TEKKEN, tmp_path) == "checked\n"


def test_a_tokenizer_class_adds_no_token_that_the_files_lack(tmp_path):
    assert Tokenizer.load(save_model(tmp_path, "qwen2")).vocab_size == len(VOCAB)
