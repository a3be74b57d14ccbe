import json
import random

import pytest
from omegaconf import OmegaConf

from mpt import PPOConfig, UsageError, load_config
from mpt.config.inference import GenerateConfig
from mpt.config.settings import checked_copy, to_yaml


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "a.yaml").write_text(text)
        return load_config(tmp_path / "a.yaml", overrides)

    return load


def test_references_on_the_command_line_are_expanded(monkeypatch):
    monkeypatch.setenv("SEED", "010")
    words = ["output=runs/lr${optim.lr}_${train.seed}", "optim.lr=3e-5", "train.seed=${oc.env:SEED}"]
    config = load_config(None, [*words, "critic.lr=${optim.lr}", "algorithm.loss_args.clip=${algorithm.value_clip}"])
    assert (config.output, config.critic.lr, config.algorithm.loss_args) == ("runs/lr3e-05_10", 3e-5, {"clip": 0.2})
    with pytest.raises(UsageError, match=r"output refers to \$\{optim.lrr\}, which is no key. Did you mean lr"):
        load_config(None, ["output=runs/${optim.lrr}"])
    assert load_config(None, {"output": "${optim.lr}"}).output == "${optim.lr}"


@pytest.mark.parametrize("text", ["${", "${{ price }}", "${output}", "${user.name}", "\\${optim.lr}", "???", "\\\\${"])
def test_templates_stop_strings_and_prompts_keep_their_text(load, text):
    config = load_config(None, [f"data.chat_template={text}", f"rollout.stop=[{json.dumps(text)}]"])
    assert (config.data.chat_template, config.rollout.stop) == (text, [text])
    assert load(to_yaml(config)) == checked_copy(config) == config
    assert load_config(None, ["model.path=m", f"prompt={text}"], GenerateConfig).prompt == text


@pytest.mark.parametrize("seed", range(20))
def test_a_file_expands_as_in_omegaconf(load, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setenv("SET", "a ${b} \\")
    monkeypatch.setenv("NUMBER", "1e-3")
    monkeypatch.delenv("UNSET", raising=False)
    parts = ["x", " ", "$", "}", "\\z", "\\\\${optim.lr}", "\\${y}", "${optim.lr}", "${ train.steps }", "${oc.env:SET}"]
    parts += ["${oc.env:UNSET, 'a, b'}", "${oc.env:UNSET,${train.steps}}", "${oc.decode:${oc.env:NUMBER}}"]
    parts += ["${rollout.stop[1]}", "${rollout.stop.0}", "${oc.env:UNSET,null}"]
    entries = {}
    for name in "abcdef":
        earlier = [form % each for each in entries for form in ("${.%s}", "${algorithm.loss_args.%s}")]
        entries[name] = "".join(rng.choices(parts + earlier, k=rng.randint(1, 3)))
    entries["g"] = "${rollout.stop}"
    tree = {"optim": {"lr": 1e-5}, "train": {"steps": 7}, "rollout": {"stop": ["p", "q"]}}
    tree["algorithm"] = {"loss_args": entries}
    expected = OmegaConf.to_container(OmegaConf.create(tree), resolve=True)["algorithm"]["loss_args"]
    config = load(json.dumps(tree))
    assert config.algorithm.loss_args == expected
    assert load(to_yaml(config)) == config


def test_a_config_that_omegaconf_wrote_is_read(load):
    config = PPOConfig()
    config.rollout.stop, config.algorithm.loss_args = ["no", "1e5", "\n", "é"], {"a": "1e5", "b": 1e-9, "c": [None]}
    assert load(OmegaConf.to_yaml(OmegaConf.structured(config))) == load(to_yaml(config)) == config


def test_an_override_of_an_entry_leaves_its_alias_alone(load):
    config = load("algorithm: {loss_args: &a {x: 1}, advantage_args: *a}", "algorithm.loss_args.x=2")
    assert (config.algorithm.loss_args, config.algorithm.advantage_args) == ({"x": 2}, {"x": 1})


def chain(first, step, count=50):
    rows = [f"  k{i + 1}: {step.replace('LAST', f'k{i}').replace('THIS', f'k{i + 1}')}" for i in range(count)]
    return "\n".join(["algorithm.loss_args:", f"  k0: {first}", *rows])


HOSTILE = {
    "deep": ("output: " + "[" * 100_000, "nested more than 32 deep"),
    "dotted": ("? data.eval" + ".a" * 100_000 + "\n: 1", "nested more than 32 deep"),
    "deep aliases": (chain("&k0 [1]", "&THIS [*LAST]", 200), "nested more than"),
    "aliases": (chain("&k0 [1]", "&THIS [*LAST, *LAST]"), "more than 50,000 values"),
    "merges": (chain("&k0 {a: 1}", "&THIS {<<: [*LAST, *LAST]}"), "more than 50,000 values"),
    "long aliases": (chain("&k0 " + "x" * 50_000, "*k0"), "1,048,576 characters"),
    "own alias": ("data.train: &a [*a]", "refers to a value that contains it"),
    "doubled text": (chain("x" * 1000, "${.LAST}${.LAST}"), "more than 1,048,576 characters"),
    "doubled nothing": (chain("''", "${.LAST}${.LAST}"), "more than 50,000 values"),
    "doubled lists": (chain("[1]", "['${..LAST}', '${..LAST}']"), "more than 50,000 values"),
    "deep references": (chain("[1]", "['${..LAST}']", 150), "nested more than"),
    "nested": ("output: a" + "${" * 20_000 + "b" + "}" * 20_000, "nested more than 64 deep"),
    "circle": ("output: ${model.path}\nmodel.path: a${output}", "in a circle"),
    "own section": ("data.train: ${data}", "in a circle"),
    "large": ("#" * (2 << 20), "larger than 1,048,576 bytes"),
    "long number": ("train.steps: " + "9" * 5000, "train.steps cannot be"),
    "tag": ("output: !!python/name:os.system", "is not allowed"),
    "wrong tag": ("optim.lr: !!bool x", "not a valid bool"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_file_is_refused(load, name):
    text, message = HOSTILE[name]
    with pytest.raises(UsageError, match=message):
        load(text)


def test_deep_values_are_refused_on_the_command_line_and_in_python():
    endless = []
    endless.append(endless)
    for overrides in (["data.train=" + "[" * 100_000], {"data.train": endless}):
        with pytest.raises(UsageError, match="nested more than 32 deep"):
            load_config(None, overrides)
