"""Copies of a row's values for user code, made only when that code looks at them.

The lazy containers start out with the original items, so that native code which reads them directly sees the right
values. Every method that hands out an item or changes the container first replaces the items with deep copies.
"""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, SupportsIndex

_IMMUTABLE = (str, int, float, bytes, type(None))


def private_list(items: Iterable[Any]) -> list[Any]:
    """Samples of a group share their row, so each item is copied on its own."""
    return [item if type(item) in _IMMUTABLE else copy.deepcopy(item) for item in items]


def lazy_list(items: list[Any]) -> list[Any]:
    """Behaves as `private_list(items)`."""
    return list(items) if all(isinstance(item, _IMMUTABLE) for item in items) else _LazyList(items)


def lazy_dict(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Behaves as a deep copy. Reading one key copies only that key's value."""
    return dict(values) if all(isinstance(item, _IMMUTABLE) for item in values.values()) else _LazyDict(values)


class _LazyList(list):
    _is_private = False

    def _make_private(self) -> None:
        if not self._is_private:
            self._is_private = True
            self[:] = private_list(self)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + self.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return list, (self.copy(),)


class _LazyDict(dict):
    def __init__(self, values: Any = ()) -> None:
        super().__init__(values)
        self._shared = set(dict.keys(self))

    def _make_private(self) -> None:
        for key in list(self._shared):
            self._make_one_private(key)

    def _make_one_private(self, key: Any) -> None:
        if key in self._shared:
            self._shared.remove(key)
            super().__setitem__(key, copy.deepcopy(super().__getitem__(key)))

    def __getitem__(self, key: Any) -> Any:
        self._make_one_private(key)
        return super().__getitem__(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._shared.discard(key)
        super().__setitem__(key, value)

    def __iter__(self) -> Any:
        # With this override, `dict(self)` and `**self` read the values through `__getitem__`.
        return super().__iter__()

    def get(self, key: Any, default: Any = None) -> Any:
        self._make_one_private(key)
        return super().get(key, default)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (self.copy(),)


def _after_copying(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        self._make_private()
        return method(self, *arguments, **keywords)

    return call


_LIST_METHODS = (
    *("__getitem__", "__iter__", "__reversed__", "__add__", "__mul__", "__rmul__", "copy", "pop", "sort"),
    *("__setitem__", "__iadd__", "__imul__", "append", "extend", "insert"),
)
_DICT_METHODS = (
    *("values", "items", "copy", "pop", "popitem", "setdefault", "__or__", "__ror__"),
    *("__delitem__", "__ior__", "clear", "update"),
)
for _name in _LIST_METHODS:
    setattr(_LazyList, _name, _after_copying(getattr(list, _name)))
for _name in _DICT_METHODS:
    setattr(_LazyDict, _name, _after_copying(getattr(dict, _name)))
