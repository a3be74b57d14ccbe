"""Sources, `data.as_chat` and `data.system` in the supervised jobs."""

import pytest

from mpt import UsageError
from tests.data.tiny import assistant, user
from tests.supervised.runs import CHAT_PAIRS, COMPLETIONS, PAIRS, make_trainer, write_rows
from tests.tiny import save_model

SYSTEM = {"role": "system", "content": "be brief"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), "gpt2")


@pytest.fixture
def keys(model, tmp_path):
    return {"model.path": model, "output": tmp_path / "output", "train.precision": "fp32", "train.batch_size": 6}


@pytest.mark.parametrize(("job", "rows", "argument"), [("sft", COMPLETIONS, "examples"), ("reward", PAIRS, "pairs")])
def test_a_sources_loss_is_that_of_its_rows_alone(keys, job, rows, argument):
    parts = {"a": rows[:2], "b": rows[2:4], "c": rows[4:]}
    labelled = [row | {"data_source": name} for name, own in parts.items() for row in own]
    keys |= {"data.weights": {"a": 2, "b": 1, "c": 0}, "train.microbatch_tokens": 40}
    trainer = make_trainer(job, keys, **{argument: labelled, f"eval_{argument}": parts})
    alone, mixed = trainer.evaluate(), trainer.train_step()
    for name in "ab":
        assert mixed[f"source/{name}/loss"] == pytest.approx(alone[f"eval/{name}/loss"], rel=1e-5)
    assert (mixed["source/c/loss"], mixed["source/c/share"], mixed["train/epoch"]) == (None, 0, 1.5)
    weighted = sum(mixed[f"source/{name}/loss"] * mixed[f"source/{name}/share"] for name in "ab")
    assert weighted == pytest.approx(mixed["train/loss"], rel=1e-5)


def test_a_resume_and_the_cache_notice_rows_that_changed_their_source(keys, tmp_path):
    first, second, third = (write_rows(tmp_path / f"{row}.jsonl", [COMPLETIONS[row]]) for row in range(3))
    make_trainer("sft", keys | {"data.train": {"a": [first, second], "b": third}, "train.steps": 1}).train()
    with pytest.raises(UsageError, match=r"data\.train has changed"):
        make_trainer("sft", keys | {"data.train": {"a": first, "b": [second, third]}, "train.steps": 2}).train()


def test_as_chat_and_system_give_the_tokens_of_the_chats_written_out(keys, tmp_path):
    def tokens(job, rows, **data):
        data["train"] = write_rows(tmp_path / "rows.jsonl", rows)
        return make_trainer(job, keys | {"data": data}).sets["data.train"].fingerprint

    chats = [{"messages": [user(row["prompt"]), assistant(row["completion"])]} for row in COMPLETIONS]
    with_system = [{"messages": [SYSTEM, *row["messages"]]} for row in chats]
    # The same file is read three times in a row, so the cache would answer if it missed a key.
    plain, as_chat = tokens("sft", COMPLETIONS), tokens("sft", COMPLETIONS, as_chat=True)
    told = tokens("sft", COMPLETIONS, system="be brief")
    assert plain != as_chat == tokens("sft", chats) != told
    assert told == tokens("sft", chats, system="be brief") == tokens("sft", with_system, system="other")

    written = [row | {"prompt": [SYSTEM, *row["prompt"]]} for row in CHAT_PAIRS]
    whole = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in CHAT_PAIRS]
    assert tokens("dpo", written) == tokens("dpo", PAIRS, system="be brief") == tokens("dpo", whole, system="be brief")
    assert tokens("reward", written) == tokens("reward", PAIRS, system="be brief")
