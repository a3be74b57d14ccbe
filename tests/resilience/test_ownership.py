"""Publishing into a folder that other people write to as well."""

import os
import random

import pytest

from mpt.errors import UsageError
from mpt.files import ownership
from mpt.files.ownership import RECEIPT, Receipt, publish_into, require_apart

NAMES = ["config.json", "model.safetensors", "model-00001-of-00002.safetensors", "adapter/a.json", "adapter/b.json"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != RECEIPT)
    return {str(path.relative_to(folder)): path.read_text() for path in files}


@pytest.mark.parametrize("seed", range(10))
def test_publishing_replaces_its_own_files_and_loses_no_others(tmp_path, seed):
    draw, target = random.Random(seed), tmp_path / "hf"
    for version in range(5):
        names = draw.sample([*NAMES, "README.md", ".git/HEAD", "adapter/notes"], draw.randrange(3))
        write(target, {name: f"user {version} {name}" for name in names})
        theirs = {name: text for name, text in read(target).items() if text.startswith("user")}
        ours = dict.fromkeys(draw.sample(NAMES, 3), f"mpt {version}")
        notes = publish_into(target, write(tmp_path / "staged", ours), source=str(version))
        found = read(target)
        assert sorted(found.values()) == sorted([*theirs.values(), *ours.values()])
        assert ours.items() <= found.items()
        assert {name for name in found if name.endswith(".safetensors")} <= set(ours)
        moved = {name for name, text in theirs.items() if found.get(name) != text}
        assert moved <= set(NAMES) and len(notes) == len(moved)
        assert Receipt.read(target).source == str(version)
        assert not (tmp_path / "staged").exists()


def test_links_are_followed_to_the_folder_and_never_inside_it(tmp_path):
    real, link = tmp_path / "real", tmp_path / "hf"
    publish_into(real, write(tmp_path / "staged", dict.fromkeys(NAMES, "old")))
    link.symlink_to(real)
    for name in ("adapter", "config.json"):
        (real / name).symlink_to((real / name).rename(tmp_path / name))
    publish_into(link, write(tmp_path / "staged", dict.fromkeys(NAMES, "new")))
    assert link.is_symlink()
    assert {(real / name).read_text() for name in NAMES} == {"new"}
    assert {(tmp_path / name).read_text() for name in ("config.json", "adapter/a.json", "adapter/b.json")} == {"old"}


def test_a_crash_never_mixes_two_versions_and_the_next_call_mends_it(tmp_path, monkeypatch):
    def move_once(source, destination):
        os.rename(source, destination)
        raise OSError

    target = tmp_path / "hf"
    publish_into(target, write(tmp_path / "staged", dict.fromkeys(NAMES, "old")))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(ownership.shutil, "move", move_once)
        publish_into(target, write(tmp_path / "staged", dict.fromkeys(NAMES, "new")))
    assert list(read(target).values()) == ["new"] and Receipt.read(target).source is None
    assert publish_into(target, write(tmp_path / "staged", dict.fromkeys(NAMES, "newer"))) == []
    assert read(target) == dict.fromkeys(NAMES, "newer")


def test_an_input_is_recognised_through_links(tmp_path):
    write(tmp_path, {"out/eval.jsonl": "", "out/hf/config.json": "", "out/data.jsonl": ""})
    written = [tmp_path / "out/eval.jsonl", tmp_path / "out/hf"]
    (tmp_path / "soft").symlink_to(tmp_path / "out/hf/config.json")
    (tmp_path / "hard").hardlink_to(tmp_path / "out/eval.jsonl")
    for name in ("soft", "hard", "out/hf/../hf"):
        with pytest.raises(UsageError, match=r"data\.eval=\S+ is an input"):
            require_apart(written, {"data.eval": tmp_path / name})
    require_apart(written, {"data.eval": tmp_path / "out/data.jsonl", "model.path": "org/name", "lora.path": None})
