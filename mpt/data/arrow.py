"""Undoes what Arrow does to nested values: it stores JSON as text, and pads objects with the keys of other rows."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pyarrow

Change = Callable[[Any], Any]


def json_decoder(kind: "pyarrow.DataType", decode: Change) -> Change | None:
    """A function that decodes the JSON in a value of this type, at any depth. None if the type holds no JSON."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: None if text is None else decode(text)
    return _for_children(kind, lambda child: json_decoder(child, decode))


def padding_remover(kind: "pyarrow.DataType") -> Change | None:
    """A function that drops the null fields of structs, at any depth. None if the type holds no struct.

    A null inside a JSON value or a map is the user's own, and stays.
    """
    import pyarrow

    in_children = _for_children(kind, padding_remover)
    if not pyarrow.types.is_struct(kind):
        return in_children

    def remove(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        filled = {key: item for key, item in value.items() if item is not None}
        return in_children(filled) if in_children else filled

    return remove


def _for_children(kind: "pyarrow.DataType", change_for: Callable[[Any], Change | None]) -> Change | None:
    """Applies `change_for(child's type)` to each child of a struct, a map or a list. None if no child changes."""
    import pyarrow

    if pyarrow.types.is_struct(kind):
        changes = {field.name: change for field in kind if (change := change_for(field.type))}
        return _in_objects(changes.get) if changes else None
    if pyarrow.types.is_map(kind):
        change = change_for(kind.item_type)
        return _in_objects(lambda _: change) if change else None
    if pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        change = change_for(kind.value_type)
        return _in_lists(change) if change else None
    return None


def _in_objects(change_at: Callable[[Any], Change | None]) -> Change:
    def apply(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: change(item) if (change := change_at(key)) else item for key, item in value.items()}

    return apply


def _in_lists(change: Change) -> Change:
    return lambda value: list(map(change, value)) if isinstance(value, list) else value
