"""A reward reads exactly what the policy wrote, and can tell it from what an episode appended."""

import asyncio

import pytest
from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from mpt import GRPOConfig, GRPOTrainer, load_config
from mpt.config.data import DataConfig
from mpt.config.generation import SamplingConfig
from mpt.data.chat.renderer import ChatRenderer
from mpt.data.prompts import make_prompts
from mpt.data.tokenizer import Tokenizer
from mpt.rewards.models import RewardText
from mpt.rollout.completion_text import completions_of
from mpt.rollout.episode import Episode, SharedByEpisodes
from mpt.rollout.turn import Piece, Progress
from tests.data.templates import hf_tokenizer, source_of, tokenizer_of
from tests.data.tiny import assistant, user
from tests.rollout.test_rewards import score
from tests.tiny import make_model, read_rows


def llama_2_style():
    """SentencePiece's conventions: a text opens with a space, which decoding takes away again."""
    pieces = ["<s>", "</s>", "<unk>", "\n", "▁", *"abcdefghijklmnopqrstuvwxyz0123456789.", "▁g"]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, [("▁", "g")], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>"))


def play(tokenizer, row, turns, function, **keys):
    """Runs an episode in which the policy samples `turns`, which are lists of ids. Returns its completion."""
    config = DataConfig(**keys)
    renderer = ChatRenderer(tokenizer, config.chat_template, config.chat_template_kwargs)
    (prompt,), scripted = make_prompts([row], tokenizer, config, 9999), iter(turns)
    if not isinstance(prompt.content, str):
        renderer.read(prompt.content)
        tokenizer.end_ids |= renderer.end_ids()

    async def sample(*_):
        ids = next(scripted)
        return Piece(ids, [0.0] * len(ids), [0] * len(ids), True)

    episode = Episode(prompt, SamplingConfig(999), SharedByEpisodes(renderer, 9999), sample, Progress())
    asyncio.run(function(episode))
    return completions_of(tokenizer, {0: prompt}, [episode.progress.sample(prompt.ids, 0)])[0]


def reward_text(folder, tokenizer):
    make_model(labels=1, max_position_embeddings=999).config.save_pretrained(folder)
    return RewardText(str(folder), ChatRenderer(tokenizer))


def test_a_continuation_keeps_its_opening_space(tmp_path):
    tokenizer, seen = llama_2_style(), []
    good = tokenizer.hf.convert_tokens_to_ids(["▁g", "o", "o", "d"])

    async def run(episode):
        seen.append(await episode.generate())
        episode.append(".7")
        seen.append(await episode.generate())

    completion = play(tokenizer, "the film was", [good, [*good, tokenizer.eos_id]], run)
    assert seen == [" good", " good"] and completion.text == " good.7 good"
    assert completion.turns == [assistant(" good"), {"role": "tool", "content": ".7"}, assistant(" good")]
    (ids,) = reward_text(tmp_path, tokenizer).encode(["the film was"], [completion.text])
    assert tokenizer.ids_to_text(ids) == "the film was good.7 good"


def test_only_the_end_token_is_hidden():
    hf = hf_tokenizer("smollm2")
    hf.add_special_tokens({"additional_special_tokens": ["</calc>"]})
    tokenizer = Tokenizer(hf)

    async def run(episode):
        while "</calc>" in await episode.generate(stop=["</calc>"]):
            episode.append("2")

    turns = map(tokenizer.text_to_ids, ["<calc>1+1</calc>", "It is 2.<|im_end|>"])
    assert play(tokenizer, [user("1+1?")], turns, run).messages == [
        assistant("<calc>1+1</calc>"),
        {"role": "tool", "content": "2"},
        assistant("It is 2."),
    ]


@pytest.mark.parametrize("as_message", [False, True])
@pytest.mark.parametrize(("written", "reward"), [("Let me see.", 0.0), ("\\boxed{10}", 1.0)])
def test_a_tools_answer_earns_the_policy_nothing(as_message, written, reward):
    from trl.rewards import accuracy_reward

    async def run(episode):
        await episode.generate()
        if as_message:
            episode.append_messages([{"role": "tool", "content": "\\boxed{10}"}])
        else:
            episode.append(" \\boxed{10}")
        await episode.generate()

    tokenizer = tokenizer_of("qwen2_5")
    turns = map(tokenizer.text_to_ids, [written, "No idea.<|im_end|>"])
    completion = play(tokenizer, {"prompt": [user("4+6?")], "solution": "10"}, turns, run)
    assert score(accuracy_reward, completions=[completion]).total == [reward]


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "phi3", "smollm3", "mistral_7b_v0_3", "cohere2"])
def test_appended_messages_continue_the_chat_as_transformers_renders_it(name, is_closed):
    hf, question = hf_tokenizer(name), user("Why <s>?")
    hf.chat_control_tokens = []
    tokenizer, arguments = Tokenizer(hf), {"enable_thinking": False}
    prompt = hf.apply_chat_template([user("Hi.")], add_generation_prompt=True, tokenize=False, **arguments)
    (transcript,) = ChatRenderer(tokenizer, None, arguments).read([user("Hi."), assistant("Yes.")]).transcripts()
    turn = transcript.rounds[0].turn.text
    sampled = tokenizer.text_to_ids(turn if is_closed else turn[: turn.index(".") + 1])

    async def run(episode):
        await episode.generate()
        episode.append_messages([question])

    completion = play(tokenizer, [user("Hi.")], [sampled], run, chat_template_kwargs=arguments)
    chat = [user("Hi."), assistant("Yes."), question]
    expected = hf.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **arguments)
    assert prompt + tokenizer.ids_to_text(completion.ids) == expected
    assert hf.bos_token_id not in completion.ids and completion.messages[1:] == [question]


def test_a_result_follows_a_call_in_formats_that_need_one():
    tokenizer = tokenizer_of("gptoss")
    call = " to=functions.tide<|channel|>commentary json<|message|>{}<|call|>"

    async def run(episode):
        await episode.generate()
        episode.append_messages([{"role": "tool", "name": "tide", "content": "low"}])

    completion = play(tokenizer, [user("Hi.")], [tokenizer.text_to_ids(call)], run)
    result = '<|start|>functions.tide to=assistant<|channel|>commentary<|message|>"low"<|end|><|start|>assistant'
    assert tokenizer.ids_to_text(completion.ids) == call + result


def test_a_reward_model_reads_an_episodes_messages(tmp_path):
    turns = [assistant("Wait."), {"role": "tool", "content": "low"}, assistant("Low."), user("Sure?")]
    for name, role in (("qwen2_5", "tool"), ("phi3", "user"), ("gemma3", "user")):
        tokenizer = tokenizer_of(name)
        chat = [user("Tide?"), turns[0], turns[1] | {"role": role}, turns[2]]
        expected = tokenizer.hf.apply_chat_template(chat, return_dict=False)
        assert reward_text(tmp_path, tokenizer).encode([chat[:1]], [turns]) == [expected]


@pytest.mark.parametrize("name", ["smollm2", "phi3", "gemma"])
def test_a_reward_model_without_tools_reads_all_of_the_text(tmp_path, name):
    asked = assistant("") | {"tool_calls": [{"function": {"name": "tide", "arguments": {"port": "Cork"}}}]}
    prompt = [{"role": "system", "content": "Brief."}, user("Tide?"), asked, {"role": "tool", "content": "low"}]
    turns = [assistant(" is low."), user("Sure?"), assistant("Yes.")]
    call = '{"name": "tide", "arguments": {"port": "Cork"}}'
    chat = [user("Brief.\nTide?"), assistant(call), user("low"), assistant("It is low."), *turns[1:]]
    (ids,) = reward_text(tmp_path, tokenizer_of(name)).encode([[*prompt, assistant("It")]], [turns])
    assert ids == tokenizer_of(name).hf.apply_chat_template(chat, return_dict=False)


def test_an_end_token_that_swallows_whitespace_does_so_in_episodes():
    hf = hf_tokenizer("phi3")
    hf.add_tokens([AddedToken("<|end|>", special=True, rstrip=True)], special_tokens=True)
    tokenizer = Tokenizer(hf)

    async def run(episode):
        await episode.generate()
        episode.append_messages([user("Why?")])

    completion = play(tokenizer, [user("Hi.")], [tokenizer.text_to_ids("Yes.<|end|>")], run)
    chat = [user("Hi."), assistant("Yes."), user("Why?")]
    expected = hf.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert [*completion.prompt.ids, *completion.ids] == expected and "<|end|><|user|>" in hf.decode(expected)


def test_a_reward_model_keeps_a_system_prompt_that_its_template_moves(tmp_path):
    tokenizer, prompt = tokenizer_of("mistral_7b_v0_3"), [{"role": "system", "content": "Be brief."}, user("Hi.")]
    (ids,) = reward_text(tmp_path, tokenizer).encode([prompt], ["Yes.</s>"])
    assert tokenizer.ids_to_text(ids) == "<s>[INST] Be brief.\n\nHi.[/INST] Yes.</s></s>"
    assert ids.count(tokenizer.eos_id) == 1


async def asks_again(episode):
    await episode.generate(max_new_tokens=2)
    episode.append_messages([user("Again.")])
    await episode.generate(max_new_tokens=2)


def test_later_turns_use_the_runs_template_and_arguments_at_every_step(tmp_path):
    hf = hf_tokenizer("qwen3")
    hf.chat_template = "{% for m in messages %}OWN {{ m.content }}</s>{% endfor %}"
    hf.save_pretrained(tmp_path / "model")
    make_model(vocab_size=len(hf), eos_token_id=None, max_position_embeddings=256).save_pretrained(tmp_path / "model")
    settings = {
        "output": tmp_path / "output",
        "model.path": tmp_path / "model",
        "data.chat_template": source_of("qwen3"),
        "data.chat_template_kwargs": {"enable_thinking": False},
        "rollout.function": f"{__name__}:asks_again",
        "rollout.prompts_per_step": 1,
        "rollout.samples_per_prompt": 2,
        "train.steps": 2,
        "checkpoint.every": 1,
    }
    config = load_config(None, settings, GRPOConfig)
    trainer = GRPOTrainer(config, prompts=[[user("Hi.")]], reward_fn=lambda turns: [len(each) for each in turns])
    assert [row["reward/mean"] for row in trainer.train()] == [3, 3]
    trainer.close()
    for step in (1, 2):
        for row in read_rows(tmp_path / "output" / "rollouts" / f"step_{step}.jsonl"):
            appended = [token for token, mask in zip(row["completion_ids"], row["loss_mask"], strict=True) if not mask]
            ending = "\n<|im_start|>user\nAgain.<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
            assert hf.decode(appended).removeprefix("<|im_end|>") == ending
