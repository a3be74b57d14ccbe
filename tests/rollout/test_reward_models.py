import random

import pytest
import torch
import transformers

from mpt.errors import UsageError
from mpt.rewards import models as reward_models
from mpt.rewards.models import ClassifierReward, RewardText, label_index, scores_from_logits
from tests.data.tiny import EOS, assistant, tiny_tokenizer, user

SIZES = {"vocab_size": 99, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def config_of(family, **options):
    sizes = {"d_head": 8, "d_inner": 8} if family == "xlnet" else {"max_position_embeddings": 32}
    return transformers.AutoConfig.for_model(family, **SIZES, **sizes, intermediate_size=8, **options)


def save(folder, config, tokenizer=None, kind=transformers.AutoModelForSequenceClassification):
    torch.manual_seed(0)
    model = kind.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    model.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save(folder)
    return model


def reward_text(folder, **options):
    config_of("gpt2").save_pretrained(folder)
    tiny_tokenizer(**options).save(folder)
    return RewardText(str(folder))


def read_back(text, prompts, completions):
    return [text.tokenizer.ids_to_text(ids) for ids in text.encode(prompts, completions)]


def test_text_goes_through_the_reward_models_own_template(tmp_path):
    prompts = ["q", [user("q")], [user("q"), assistant("So")]]
    completions = ["r", [assistant("r")], [assistant(" r")]]
    chat_model = reward_text(tmp_path / "chat")
    assert read_back(chat_model, prompts, completions) == ["<s>qr", "<s>u:q</s>a:r</s>", "<s>u:q</s>a:So r</s>"]
    plain_model = reward_text(tmp_path / "plain", template=None, frame="<s> $A </s>")
    assert read_back(plain_model, prompts, completions) == ["<s>qr</s>", "<s>q\nr</s>", "<s>q\nSo r</s>"]


def test_long_text_is_cut_from_the_left(tmp_path):
    text = reward_text(tmp_path, frame="<s> $A </s>", model_max_length=8)
    found = read_back(text, ["01234", "012", [user("01234")]], ["56789", "345", "56"])
    assert (found, text.cut) == (["<s>456789</s>", "<s>012345</s>", "<s>4</s>a:56</s>"], 2)
    assert len(reward_text(tmp_path / "wide").encode(["x" * 99], ["y"])[0]) == 32


def test_labels_and_scores():
    several, one = config_of("gpt2", id2label={0: "Bad", 1: "Good"}), config_of("gpt2", num_labels=1)
    assert [label_index(several, label) for label in ("GOOD", "bad", "1", 0)] == [1, 0, 1, 0]
    assert label_index(one, None) is None
    for label in (None, "fine", "2"):
        with pytest.raises(UsageError, match=r"reward\.model_label to one of: Bad \(0\), Good \(1\)"):
            label_index(several, label)
    with pytest.raises(UsageError, match="one output"):
        label_index(one, "good")
    assert scores_from_logits(torch.tensor([[1.0, 3.0]]).log(), 1) == pytest.approx([0.75])
    assert scores_from_logits(torch.tensor([[-7.0]]), None) == [-7.0]


@pytest.mark.parametrize(("family", "pad"), [("gpt2", None), ("llama", EOS), ("bert", 2), ("xlnet", 2)])
def test_batches_score_as_single_unpadded_sequences(tmp_path, monkeypatch, capfd, family, pad):
    config = config_of(family, num_labels=1, pad_token_id=pad)
    model = save(tmp_path, config, tiny_tokenizer(pad_token="<unk>" if pad == 2 else None))
    model.config.pad_token_id = None  # so that a decoder reads its last position
    rng = random.Random(0)
    answers = ["".join(rng.choices("abc", k=rng.randrange(20))) for _ in range(12)]
    prompts = ["q", [user("q")]] * 6
    capfd.readouterr()  # Saving the model printed a progress bar.
    reward = ClassifierReward(str(tmp_path), None, "cpu")
    expected = [model(torch.tensor([ids])).logits.item() for ids in reward.text.encode(prompts, answers)]
    assert max(expected) - min(expected) > 0.01
    for budget in (1, 60, 8192):
        monkeypatch.setattr(reward_models, "_BATCH_TOKENS", budget)
        assert reward(prompts, answers) == pytest.approx(expected, abs=1e-4)
    assert reward([], []) == []
    assert capfd.readouterr() == ("", "")


def test_a_missing_or_misshapen_head_is_named(tmp_path):
    save(tmp_path / "lm", config_of("gpt2"), kind=transformers.AutoModelForCausalLM)
    save(tmp_path / "other", config_of("gpt2", num_labels=3))
    config_of("gpt2", num_labels=1).save_pretrained(tmp_path / "other")
    for name in ("lm", "other"):
        with pytest.raises(UsageError, match=r"score\.weight"):
            ClassifierReward(str(tmp_path / name), None, "cpu")


@pytest.mark.hub
def test_a_real_sentiment_model():
    reward = ClassifierReward("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "positive", "cpu")
    good, bad = reward(["The film was", "The film was"], [" wonderful.", " dull" * 600])
    assert good > 0.99 and bad < 0.1 and reward.text.cut == 1
