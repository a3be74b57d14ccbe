"""Measures how deeply lists and mappings are nested, without recursion."""

from typing import Any

_CONTAINERS = (dict, list, tuple)


def is_nested_deeper(value: Any, limit: int) -> bool:
    """A list or a mapping of plain values has a depth of 1. A value that contains itself exceeds any limit."""
    level = [value] if isinstance(value, _CONTAINERS) else []
    for _ in range(limit):
        if not level:
            return False
        # By identity, so that a value that many others share is visited once per level.
        children = {
            id(child): child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, _CONTAINERS)
        }
        level = list(children.values())
    return bool(level)
