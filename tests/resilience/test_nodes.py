"""Jobs across two network namespaces, and the short form of the fault tool."""

import pytest

from mpt.config.settings import to_yaml
from tests.resilience.runs import assert_same_output, train
from tests.tiny import ppo_config
from tools.faults.generators import SHORT_FAULTS, GeneratorScenario
from tools.faults.rig import linked_namespaces, two_nodes
from tools.faults.scenarios import Scenarios

NO_PRIVILEGE = "needs the right to make network namespaces"


@pytest.mark.parametrize(
    ("ranks", "keys"), [(2, ["parallel.tp=2"]), (1, ["critic.ranks=1"])], ids=["shared", "split placement"]
)
def test_two_nodes_equal_one_process(settings, out, tmp_path, ranks, keys):
    (tmp_path / "run.yaml").write_text(to_yaml(ppo_config(settings, checkpoint__every=1)))
    with linked_namespaces() as namespaces:
        if not namespaces:
            pytest.skip(NO_PRIVILEGE)
        nodes = two_nodes(tmp_path, namespaces, ranks, [tmp_path / "run.yaml", *keys])
        for code, printed in [node.finish() for node in nodes]:
            assert code == 0, printed
    # The third step shows that what the nodes saved loads on another placement.
    assert train(settings, train__steps=3) == [3]
    train(settings, train__steps=3, output=tmp_path / "alone")
    assert_same_output(out, tmp_path / "alone", 3, exact=False)


@pytest.mark.slow
def test_generators_on_another_node_learn_and_lose_nothing_in_faults(tmp_path):
    with linked_namespaces() as namespaces:
        if not namespaces:
            pytest.skip(NO_PRIVILEGE)
        assert "4 faults" in GeneratorScenario(tmp_path, namespaces, ranks=1).run(SHORT_FAULTS)


@pytest.fixture(scope="module")
def scenarios(tmp_path_factory):
    return Scenarios(tmp_path_factory.mktemp("faults"), forked=True)


@pytest.mark.slow
def test_killed_ranks_change_nothing(scenarios):
    assert "3 kills" in scenarios.kills(3, seed=0)


@pytest.mark.slow
def test_a_full_disk(scenarios):
    assert "the last checkpoint is intact" in scenarios.full_disk()


def test_a_truncated_shard(scenarios):
    assert "critic.exp_avg.00001.safetensors" in scenarios.truncated_shard()


@pytest.mark.slow
def test_a_cut_link(scenarios):
    if not (message := scenarios.cut_link()):
        pytest.skip(NO_PRIVILEGE)
    assert "the network is down" in message
