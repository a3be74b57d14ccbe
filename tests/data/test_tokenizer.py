import json
import random

import numpy as np
import pytest
import tokenizers
import transformers

from mpt.data.tokenizer import Tokenizer
from mpt.errors import UsageError
from tests.data.tiny import BOS, EOS, tiny_tokenizer


def test_decoding_skips_special_tokens_and_keeps_whitespace():
    tokenizer = tiny_tokenizer(clean_up_tokenization_spaces=True)
    ids = [BOS, *tokenizer.text_to_ids(" so , it 's  ."), EOS]
    assert tokenizer.decode_batch([ids, np.array(ids), [], [EOS]]) == [" so , it 's  ."] * 2 + ["", ""]
    assert tokenizer.ids_to_text(ids) == "<s> so , it 's  .</s>"
    assert tokenizer.decode_batch([]) == []


def random_texts(*special_tokens):
    rng = random.Random(0)
    pieces = ["a", "box", " my", "é", "e\u0301", "箱", " ", "  ", "\n", *special_tokens]
    return ["".join(rng.choices(pieces, k=rng.randrange(9))) for _ in range(300)]


@pytest.mark.parametrize("prepend_scheme", ["first", "always", "never"])
def test_a_batch_has_the_ids_of_transformers_where_they_depend_on_offsets(prepend_scheme):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    backend.normalizer = tokenizers.normalizers.NFKC()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    special_tokens = ["<unk>", "</s>", tokenizers.AddedToken("<end>", lstrip=True, rstrip=True)]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=40, special_tokens=special_tokens, show_progress=False)
    backend.train_from_iterator(random_texts(), trainer)
    reference = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    texts = random_texts("</s>", "<end>")
    assert Tokenizer(reference).encode_batch(texts) == reference(texts, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    "options", [{"padding": True}, {"truncation": True, "max_length": 2}, {"split_special_tokens": True}]
)
def test_another_caller_of_the_same_tokenizer_changes_no_ids(options):
    tokenizer = tiny_tokenizer(pad_token="<unk>")
    texts = random_texts("</s>")
    expected = tokenizer.hf(texts, add_special_tokens=False)["input_ids"]
    assert tokenizer.hf(texts, add_special_tokens=False, **options)["input_ids"] != expected
    assert tokenizer.encode_batch(texts) == expected


def test_there_is_always_a_pad_id():
    assert tiny_tokenizer(pad_token="<unk>").pad_id == 2
    assert tiny_tokenizer().pad_id == EOS
    bare = tiny_tokenizer(eos_token=None)
    assert (bare.eos_id, bare.pad_id) == (None, 0)


def test_vocab_and_merges_are_enough(tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "Ġ": 3, "<|endoftext|>": 4}))
    (tmp_path / "merges.txt").write_text("#version: 0.2\na b\n")
    tokenizer = Tokenizer.load(tmp_path)
    assert (tokenizer.text_to_ids("ab ba"), tokenizer.eos_id, tokenizer.vocab_size) == ([2, 3, 1, 0], 4, 5)


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_sentencepiece_model_matches_its_library_also_after_saving(tmp_path, kind):
    sentencepiece = pytest.importorskip("sentencepiece")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["pack my box with five dozen jugs"] * 9),
        model_prefix=tmp_path / "pieces",
        model_type=kind,
        vocab_size=290,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "pieces.model"))
    loaded = Tokenizer.load(tmp_path / "pieces.model")
    loaded.save(tmp_path / "saved")
    for tokenizer in (loaded, Tokenizer.load(tmp_path / "saved")):
        ids = tokenizer.text_to_ids("my café box")
        assert ids == model.encode("my café box")
        assert (tokenizer.eos_id, tokenizer.vocab_size) == (model.eos_id(), len(model))
        assert tokenizer.decode_batch([[*ids, model.eos_id(), len(model) + 5]]) == ["my café box"]
        assert tokenizer.ids_to_text([*ids, model.eos_id()]) == "my café box</s>"


def test_a_path_without_a_tokenizer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    for path in (tmp_path, tmp_path / "config.json", tmp_path / "absent"):
        with pytest.raises(UsageError, match="Cannot load a tokenizer"):
            Tokenizer.load(path)


def test_code_in_a_tokenizer_folder_never_runs(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(UsageError):
        Tokenizer.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.hub
def test_gpt2():
    tokenizer = Tokenizer.load("openai-community/gpt2")
    assert tokenizer.text_to_ids("hello, world") == [31373, 11, 995]
    assert (tokenizer.vocab_size, tokenizer.eos_id, tokenizer.frame) == (50257, 50256, ([], []))
