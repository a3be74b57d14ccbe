"""What a rank reads and writes must not grow with the number of ranks."""

import sys
from pathlib import Path

import torch

from mpt.checkpoint.manifest import write_manifest
from mpt.checkpoint.resuming import open_checked
from mpt.files.ownership import file_facts
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard
from mpt.parallel.weights import save_shards
from tests.ranks import run_ranks

WHOLE = torch.arange(48.0).view(12, 4)


def read_own_rows(folder):
    job = Layout.create().job
    opened = []
    sys.addaudithook(lambda event, arguments: opened.append(str(arguments[0])) if event == "open" else None)

    def take_opened():
        names = {Path(path).name for path in opened if path.endswith(".safetensors")}
        opened.clear()
        return names

    checkpoint = open_checked(folder, job)
    checked = take_opened()
    shard = Shard("table", (12, 4), (4 * job.rank, 0), torch.empty(4, 4))
    checkpoint.tensors("actor.weight").fill(shard)
    return checked, take_opened(), shard.data


def test_a_rank_opens_only_the_files_that_it_checks_and_those_with_its_rectangles(tmp_path):
    names = [f"actor.weight.{rank:05}.safetensors" for rank in range(6)]
    for rank, name in enumerate(names):
        save_shards([Shard("table", (12, 4), (2 * rank, 0), WHOLE[2 * rank : 2 * rank + 2])], tmp_path / name)
    write_manifest(tmp_path, 1, {}, {name: file_facts(tmp_path / name) for name in names})

    checked, read, rows = zip(*run_ranks(3, read_own_rows, tmp_path), strict=True)
    assert sorted(name for own in checked for name in own) == names
    assert list(read) == [set(names[0:2]), set(names[2:4]), set(names[4:6])]
    assert torch.equal(torch.cat(rows), WHOLE)
