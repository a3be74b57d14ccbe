import json
import operator

import pytest

from mpt import UsageError, load_config
from mpt.config.settings import checked_copy, comparable_settings, flat_settings, to_yaml

FILE = """
model.path: ${oc.env:MODELS}/small
optim.lr: ${oc.env:RATE}
algorithm.loss_args:
  clip: 0.2
  judge: Bearer ${oc.env:JUDGE_API_KEY}
  token: ${oc.env:OTHER}
  copy: ${algorithm.loss_args.judge}
  url: https://me:${oc.env:DB_PASSWORD}@127.0.0.1/a
rollout.engine: remote
rollout.servers: ["http://me:hunter@2@127.0.0.1:1", "http://127.0.0.1:2/?api_key=hunter3&n=1", "${oc.env:SERVER}"]
"""
VARIABLES = {"MODELS": "/hunter/models", "RATE": "1e-5", "JUDGE_API_KEY": "sk-hunter4", "OTHER": "hunter5"}
VARIABLES |= {"DB_PASSWORD": "hunter/6", "SERVER": "http://me:hunter7@127.0.0.1:3"}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text=FILE, *overrides, **changes):
        for name, value in (VARIABLES | changes).items():
            monkeypatch.setenv(name, value)
        (tmp_path / "a.yaml").write_text(text)
        return checked_copy(load_config(tmp_path / "a.yaml", overrides))

    return load


def resolved(config):
    """The settings as version 0.1 stored them."""
    values = {key: operator.attrgetter(key)(config) for key in flat_settings(config)}
    return json.loads(json.dumps(values))


def changes(saved, config):
    before, now = comparable_settings(json.loads(json.dumps(saved)), config), flat_settings(config)
    assert "hunter4" not in json.dumps([before, now])
    return [key for key in now if before[key] != now[key]]


def test_the_run_gets_the_values_and_nothing_stores_them(load):
    config = load()
    assert (config.algorithm.loss_args["copy"], config.model.path) == ("Bearer sk-hunter4", "/hunter/models/small")
    assert "hunter" not in to_yaml(config) + json.dumps(flat_settings(config)) + repr(config.algorithm)
    assert flat_settings(config)["optim.lr"] == 1e-5


def test_a_saved_config_runs_again(load):
    config = load()
    assert flat_settings(load(to_yaml(config))) == flat_settings(config)
    again = load(to_yaml(config), MPT_URL_PASSWORD="hunter@2", MPT_URL_PASSWORD_2="hunter3")
    assert again == config
    assert "hunter" not in to_yaml(again)
    assert changes(flat_settings(config), again) == []


@pytest.mark.parametrize("store", [flat_settings, resolved])
def test_credentials_may_rotate_but_any_other_change_is_noticed(load, store):
    saved = store(load())
    assert changes(saved, load()) == []
    rotated = {"JUDGE_API_KEY": "b", "OTHER": "c", "DB_PASSWORD": "d", "SERVER": "http://me:e@127.0.0.1:3"}
    assert changes(saved, load(FILE.replace("hunter", "f"), **rotated)) == []
    assert changes(saved, load(FILE, "model.path=/hunter/models/small")) == []
    assert changes(saved, load(MODELS="/other")) == ["model.path"]
    assert changes(saved, load(FILE, "model.path=/other/small")) == ["model.path"]
    assert changes(saved, load(RATE="2e-5")) == ["optim.lr"]
    assert changes(saved, load(SERVER="http://me:hunter7@127.0.0.1:4")) == ["rollout.servers"]
    for edit in ("clip=0.3", "judge=Basic ${oc.env:JUDGE_API_KEY}", "extra=1"):
        assert changes(saved, load(FILE, f"algorithm.loss_args.{edit}")) == ["algorithm.loss_args"]


@pytest.mark.parametrize(
    "override",
    [
        "train.steps=${oc.env:OTHER}",
        "kernels=${oc.env:OTHER}",
        "rollout.stop=${oc.env:OTHER}",
        "reward.function=${oc.env:OTHER}",
        "rollout.servers=['ftp://me:hunter8@127.0.0.1']",
        "rollout.servers=http://me:hunter8@127.0.0.1",
        "rollout.servers=[http://me:hunter8@127.0.0.1",
        "http://me:hunter8@127.0.0.1",
    ],
)
def test_an_error_shows_no_secret(load, override):
    with pytest.raises(UsageError) as error:
        load(FILE, override)
    assert "hunter" not in str(error.value)
    assert error.value.__cause__ is None


def test_any_usage_error_hides_credentials(load):
    load()
    error = UsageError("sk-hunter4 failed at http://me:hunter/1@127.0.0.1:1/a and http://127.0.0.1:2/a@b")
    assert str(error) == "*** failed at http://me:***@127.0.0.1:1/a and http://127.0.0.1:2/a@b"
