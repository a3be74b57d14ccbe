"""Rows of plain values as two arrays, which the token cache keeps and a node's ranks share."""

import datetime
import decimal
import io
import pickle
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np

_VALUE_TYPES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone, decimal.Decimal)
_VALUE_TYPES_BY_NAME = {(kind.__module__, kind.__name__): kind for kind in _VALUE_TYPES}


class PlainPickler(pickle.Pickler):
    """Refuses functions and objects, whose meaning can change while their pickle does not."""

    def reducer_override(self, value: Any) -> Any:
        if (value if isinstance(value, type) else type(value)) in _VALUE_TYPES:
            return NotImplemented
        raise pickle.PicklingError


class _PlainUnpickler(pickle.Unpickler):
    """It can make only built-in values, dates and decimals, so reading a row runs no code."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) not in _VALUE_TYPES_BY_NAME:
            raise pickle.UnpicklingError(f"A stored row may not hold {module}.{name}.")
        return _VALUE_TYPES_BY_NAME[module, name]


def store_rows(rows: Iterable[Any]) -> dict[str, np.ndarray]:
    """Empty if a row holds anything but plain values."""
    content = io.BytesIO()
    offsets = array("q", [0])
    try:
        for row in rows:
            PlainPickler(content, protocol=5).dump(row)
            offsets.append(content.tell())
    except (pickle.PicklingError, RecursionError):
        return {}
    return {"rows": np.frombuffer(content.getbuffer(), np.uint8), "row offsets": np.frombuffer(offsets, np.int64)}


def has_rows(arrays: dict[str, np.ndarray]) -> bool:
    return "rows" in arrays


def read_row(arrays: dict[str, np.ndarray], index: int) -> Any:
    start, stop = arrays["row offsets"][index : index + 2]
    return _PlainUnpickler(io.BytesIO(arrays["rows"][start:stop].tobytes())).load()
