"""What must be the same for a run to carry on from a checkpoint, besides its keys."""

from collections.abc import Mapping

from mpt.errors import require


def require_same_data(saved: Mapping[str, str | None], current: Mapping[str, str | None], is_resume: bool) -> None:
    """The fingerprints of the data sets, by key. A fork may change them."""
    changed = [key for key in {**current, **saved} if current.get(key) != saved.get(key)]
    require(
        not (is_resume and changed),
        f"The content of {' and '.join(changed)} has changed since the checkpoint. "
        "Choose another output, with train.init_from to carry on from the checkpoint.",
    )


def require_same_reference(saved: str | None, current: str | None, is_resume: bool, path: str | None) -> None:
    """The fingerprints of the reference. A fork may change it by naming another `path`."""
    require(
        (path and not is_resume) or None in (saved, current) or saved == current,
        "The reference model's weights are not those that the checkpoint was trained against. "
        "Put the original back, or start another output with train.init_from and reference.path.",
    )
