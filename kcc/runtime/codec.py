"""Turn the manifest's dataclasses into JSON values and back, guided by their annotations.

A record is an object with its fields' names, and a tuple is a list. A record that is one of several
alternatives also has a `kind`, its class's name. A field with a default may be absent. An unknown
field is refused, since a loader that ignored it might launch wrongly.
"""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from kcc.errors import ArtifactError
from kcc.expression import OPERATORS, Expression

MAX_DEPTH = 200
"""Of an expression or a spec: far from Python's recursion limit."""


def versioned_document(text: str | bytes, what: str, newest: int, remedy: str) -> dict[str, Any]:
    """A JSON object, less its `format`. That comes first, since a later one may change the rest."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        raise ArtifactError(f"damaged: its {what} is not JSON") from None
    version = document.pop("format", None) if isinstance(document, dict) else None
    if type(version) is not int or version < 1:
        raise ArtifactError(f"damaged: its {what} has no format version")
    if version > newest:
        raise ArtifactError(
            f"it has format {version}, and this kcc reads up to format {newest}; "
            f"upgrade kcc, or {remedy} with this one"
        )
    return dict(document)


def encode(kind: Any, value: Any) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType) and is_dataclass(value):
        return {"kind": type(value).__name__, **encode(type(value), value)}
    if is_dataclass(kind):
        return {each.name: encode(each.type, getattr(value, each.name)) for each in fields(kind)}
    if origin is tuple:
        return [encode(parts[0], item) for item in value]
    if origin is Mapping:
        return {key: encode(parts[1], item) for key, item in value.items()}
    return value


def decode(kind: Any, value: Any, where: str) -> Any:
    """Build a `kind` from a JSON value. `where` is its path, for errors."""
    if kind in (int, str, bool):
        return _typed(kind, value, where)
    if kind == Expression:
        return _expression(value, where, MAX_DEPTH)
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        _check_depth(value, where, MAX_DEPTH)
        return value
    if is_dataclass(kind):
        return _record(kind, _typed(dict, value, where), where)
    if origin in (Union, UnionType):
        return _alternative(parts, value, where)
    if origin is tuple:
        items = enumerate(_typed(list, value, where))
        return tuple(decode(parts[0], item, f"{where}[{index}]") for index, item in items)
    if origin is Mapping:
        entries = _typed(dict, value, where).items()
        return {key: decode(parts[1], item, f"{where}[{key!r:.40}]") for key, item in entries}
    if origin is Literal:
        if value not in parts:
            raise ArtifactError(f"{where} must be one of {', '.join(map(str, parts))}")
        return value
    return _typed(kind, value, where)


def _typed(kind: type, value: Any, where: str) -> Any:
    if type(value) is not kind:
        raise ArtifactError(f"{where} is of type {type(value).__name__}, not {kind.__name__}")
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise ArtifactError(f"{where} does not fit 64 bits")
    return value


def _record(kind: Any, entries: dict[str, Any], where: str) -> Any:
    known = {field.name: field for field in fields(kind)}
    if unknown := entries.keys() - known.keys():
        raise ArtifactError(f"{where} has the unknown field {min(unknown)!r:.40}")
    for name, field in known.items():
        if name not in entries and field.default is MISSING:
            raise ArtifactError(f"{where}.{name} is missing")
    return kind(
        **{key: decode(known[key].type, item, f"{where}.{key}") for key, item in entries.items()}
    )


def _alternative(kinds: tuple[Any, ...], value: Any, where: str) -> Any:
    """One of some records, or a plain type; either may be optional."""
    if value is None and NoneType in kinds:
        return None
    records = {kind.__name__: kind for kind in kinds if hasattr(kind, "__dataclass_fields__")}
    if not records:
        return decode(kinds[0], value, where)
    entries = dict(_typed(dict, value, where))
    name = _typed(str, entries.pop("kind", None), f"{where}.kind")
    if name not in records:
        raise ArtifactError(f"{where}.kind must be one of {', '.join(records)}")
    return _record(records[name], entries, where)


def _expression(value: Any, where: str, depth_left: int) -> Expression:
    if isinstance(value, str):
        return value
    if not isinstance(value, list):
        number: int = _typed(int, value, where)
        return number
    if len(value) != 3 or not isinstance(value[0], str) or value[0] not in OPERATORS:
        raise ArtifactError(f"{where} holds a list that is not [operator, left, right]")
    if depth_left == 0:
        raise ArtifactError(f"{where} is nested more than {MAX_DEPTH} deep")
    name, left, right = value
    return name, _expression(left, where, depth_left - 1), _expression(right, where, depth_left - 1)


def _check_depth(value: Any, where: str, depth_left: int) -> None:
    if depth_left == 0:
        raise ArtifactError(f"{where} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_depth(item, where, depth_left - 1)
