"""A key is the hash of a build's inputs, and kcc's own source is always one of them."""

import hashlib
import json
import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent


def key_of(**inputs: object) -> str:
    """64 hex digits. The inputs are JSON values, and the order of keys does not matter."""
    text = json.dumps([source_hash(), inputs], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def source_hash() -> str:
    """Of contents, not times or places, so that every install of one version shares its keys."""
    total = hashlib.sha256()
    for name in _modules(""):
        source = (_PACKAGE / name).read_bytes()
        total.update(f"{name} {len(source)}\n".encode() + source)
    return total.hexdigest()


def _modules(folder: str) -> Iterator[str]:
    """What Python could import, and the data beside it: not bytecode, nor an editor's backups."""
    for item in sorted(os.scandir(_PACKAGE / folder), key=lambda item: item.name):
        stem, _, suffix = item.name.partition(".")
        if stem.isidentifier() and item.name != "__pycache__":
            if item.is_dir() and not suffix:
                yield from _modules(f"{folder}{item.name}/")
            elif suffix in ("py", "json"):
                yield folder + item.name
