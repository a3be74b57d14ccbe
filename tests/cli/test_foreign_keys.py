"""Keys of TRL and verl are answered with mpt's."""

import dataclasses
import inspect

import pytest

from mpt import DPOConfig, GRPOConfig, SFTConfig, UsageError, load_config
from mpt.algorithms.advantages import ADVANTAGES
from mpt.algorithms.losses import LOSSES
from mpt.cli.jobs import JOBS
from mpt.cli.keyed import read_settings
from mpt.config.foreign_keys import COUNTERPARTS
from mpt.config.schema import schema_keys


def test_every_suggested_key_exists():
    known = {key for job in JOBS.values() for key in schema_keys(job.schema)}
    known |= {"data.columns.text", "data.columns.prompt"}
    for key, functions in {"algorithm.loss_args": LOSSES, "algorithm.advantage_args": ADVANTAGES}.items():
        known |= {f"{key}.{name}" for each in functions.values() for name in inspect.signature(each).parameters}
    assert {key for each in COUNTERPARTS for key in each.mpt.split()} - known == set()


def test_every_name_of_trl_is_in_trl():
    import trl

    configs = trl.GRPOConfig, trl.SFTConfig, trl.DPOConfig, trl.DistillationConfig, trl.ModelConfig, trl.ScriptArguments
    known = {field.name for config in configs for field in dataclasses.fields(config)}
    known |= inspect.signature(trl.GRPOTrainer.__init__).parameters.keys()
    assert {name for each in COUNTERPARTS for name in each.trl.split()} - known == set()


@pytest.mark.parametrize(
    ("schema", "word", "advice"),
    [
        (GRPOConfig, "num_generations=4", "For TRL's num_generations, use rollout.samples_per_prompt."),
        (GRPOConfig, "beta=0.1", "use algorithm.kl_coef."),
        (DPOConfig, "beta=0.1", "use algorithm.beta."),
        (SFTConfig, "per_device_train_batch_size=4", "use train.batch_size. It counts over all ranks"),
        (SFTConfig, "--learning-rate", "not an option. For TRL's learning_rate, use optim.lr. Keys take no dashes"),
        (SFTConfig, "num_generations=4", "Unknown key num_generations. --help lists the keys."),
        (GRPOConfig, "+actor_rollout_ref.actor.clip_ratio_high=0.28", "use algorithm.loss_args.clip_high."),
        (GRPOConfig, "data.train_files=a.parquet", "For verl's data.train_files, use data.train."),
        (GRPOConfig, "use_vllm=true", "Leave out TRL's use_vllm. Generation is built in."),
    ],
)
def test_a_foreign_key_gets_the_key_of_this_command(schema, word, advice):
    with pytest.raises(UsageError) as raised:
        read_settings([word], schema)
    assert advice in str(raised.value)


def test_a_nested_file_of_verl(tmp_path):
    (tmp_path / "verl.yaml").write_text("actor_rollout_ref:\n  hybrid_engine: true\n  actor: {optim: {lr: 1.0e-6}}\n")
    with pytest.raises(UsageError, match=r"verl's actor_rollout_ref\.actor\.optim\.lr, use optim\.lr"):
        load_config(tmp_path / "verl.yaml")
