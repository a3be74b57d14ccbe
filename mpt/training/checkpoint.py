"""A checkpoint folder: `manifest.json`, and a safetensors file for each role, kind of tensor and rank."""

import functools
import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from mpt.errors import UsageError, require
from mpt.parallel.layout import Layout
from mpt.parallel.shards import Shard
from mpt.parallel.weights import StoredShards, save_shards
from mpt.training.files import link_or_copy, publish, staging, sync, write_atomically

FORMAT = 1
MANIFEST = "manifest.json"
RANK_STATE = "rank_state"


class Checkpoint:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
        except (OSError, ValueError) as error:
            raise UsageError(f"{folder} is not a readable checkpoint: {error}") from None
        version = manifest.get("format")
        require(version == FORMAT, f"{folder} has checkpoint format {version}; this mpt reads {FORMAT}. Upgrade mpt.")
        self.step: int = manifest["step"]
        self.state: dict[str, Any] = manifest["state"]
        self.files: dict[str, dict[str, int]] = manifest["files"]

    def check_files(self) -> None:
        for name, expected in self.files.items():
            path = self.folder / name
            require(
                path.is_file() and path.stat().st_size == expected["bytes"],
                f"{path} is missing or cut short. Move {self.folder} away to resume from an earlier checkpoint.",
            )

    def tensors(self, group: str) -> StoredShards:
        return StoredShards(self.folder / name for name in self.files if name.startswith(f"{group}."))

    def rank_states(self) -> list[Callable[[], Any]]:
        """A reader for what each rank that had a state of its own saved."""
        paths = [self.folder / name for name in sorted(self.files) if name.startswith(f"{RANK_STATE}.")]
        return [functools.partial(lambda path: json.loads(path.read_bytes()), path) for path in paths]

    def copy_to(self, target: Path) -> None:
        shutil.copytree(self.folder, staging(target), copy_function=link_or_copy)
        publish(target)


def write_checkpoint(
    target: Path,
    step: int,
    state: Mapping[str, Any],
    rank_state: Any,
    groups: Mapping[str, Iterable[Shard]],
    describe: Callable[[Path], None],
    layout: Layout,
) -> None:
    """Every rank writes its own shards. The first adds `state`, and publishes the folder once all is on disk."""
    folder, job, written = staging(target), layout.job, []
    if job.is_first:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
    # The first rank of each placement describes its models, one after the other.
    for placement in range(2):
        if layout.world.is_first and layout.placement == placement:
            describe(folder)
            written = [path for path in folder.glob("*/**/*") if path.is_file()]
        job.barrier()
    for group, shards in groups.items():
        if own := list(shards):
            written.append(folder / f"{group}.{job.rank:05}.safetensors")
            save_shards(own, written[-1])
    if rank_state is not None:
        written.append(folder / f"{RANK_STATE}.{job.rank:05}.json")
        written[-1].write_text(json.dumps(rank_state))
    for path in written:
        sync(path)
    own_files = {str(path.relative_to(folder)): {"bytes": path.stat().st_size} for path in written}
    files = {name: facts for share in job.gather_objects(own_files) for name, facts in share.items()}
    if job.is_first:
        manifest = {"format": FORMAT, "step": step, "state": state, "files": files}
        write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1))
        publish(target)
    job.barrier()
