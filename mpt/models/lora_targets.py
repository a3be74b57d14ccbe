"""Translates Hugging Face's names for projections, as in `lora.targets`, into `Adapter.groups`."""

from collections.abc import Collection, Sequence

from mpt.errors import require, suggestion
from mpt.models.config import EXPERTS_DOWN, EXPERTS_GATE_UP
from mpt.models.families.experts import MODULE
from mpt.models.pretrained import Pretrained

Group = tuple[str, ...]

EXPERT_PARAMETERS = {f"{MODULE}.gate_up_proj": EXPERTS_GATE_UP, f"{MODULE}.down_proj": EXPERTS_DOWN}


def target_groups(origin: Pretrained, depths: Collection[int], targets: Sequence[str] | None) -> tuple[Group, ...]:
    """A target is the end of a name, as in PEFT. Without targets, every projection at these depths is adapted."""
    names = _projections_by_name(origin, depths)
    known = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
    chosen: set[str] = set()
    for target in targets or known:
        matches = [members for name, members in names.items() if f".{name}".endswith(f".{target}")]
        require(
            matches, f"lora.targets has {target}, but this model's are {', '.join(known)}.{suggestion(target, known)}"
        )
        chosen.update(*matches)
    require(
        len(chosen.intersection(EXPERTS_GATE_UP)) != 1,
        "lora.targets has only one of the experts' gate and up projections, which share their factors. Name both.",
    )
    groups = (*origin.family.block.values(), *EXPERT_PARAMETERS.values())
    return tuple(group for group in groups if chosen.issuperset(group))


def _projections_by_name(origin: Pretrained, depths: Collection[int]) -> dict[str, Group]:
    """The experts' projections answer to their fused names, and to the names that checkpoints give each expert's."""
    family = origin.family
    names = {**family.block, **EXPERT_PARAMETERS}
    if family.experts and family.experts.separate:
        for theirs, ours in zip(family.experts.separate, EXPERTS_GATE_UP + EXPERTS_DOWN, strict=True):
            names[f"{MODULE}.{theirs}"] = (ours,)
    present = origin.config.projections(depths)
    return {name: members for name, members in names.items() if members[0] in present}
