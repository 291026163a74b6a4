"""Object code and plans on disk, a file each. Any trouble with a file or the folder is a miss."""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import sys
from contextlib import suppress
from pathlib import Path

_DEFAULT_MEGABYTES = 256
_DIGEST = 32  # bytes
_LARGEST = 2**28  # bytes; no kernel is near it
# Only files with our own names are ever removed, whatever folder the user points us to.
_OURS = re.compile(r"[0-9a-f]{64}\.kernel(\.[0-9a-f]{12})?")


def folder() -> Path:
    if chosen := os.environ.get("RECIR_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    if sys.platform == "win32":
        base = os.environ.get("LOCALAPPDATA") or "~/AppData/Local"
    elif sys.platform == "darwin":
        base = "~/Library/Caches"
    else:
        base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "recir")


def limit() -> int:
    """In bytes."""
    try:
        return max(0, int(float(os.environ["RECIR_CACHE_MB"]) * 2**20))
    except (KeyError, ValueError, OverflowError):
        return _DEFAULT_MEGABYTES * 2**20


def read(key: str) -> bytes | None:
    path = folder() / f"{key}.kernel"
    try:
        content = path.read_bytes() if path.is_file() and path.stat().st_size < _LARGEST else b""
    except OSError:
        return None
    code = content[_DIGEST:]
    if content[:_DIGEST] != _checksum(key, code):
        return None
    with suppress(OSError):
        path.touch()  # eviction goes by last use
    return code


def write(key: str, code: bytes) -> None:
    path = folder() / f"{key}.kernel"
    temporary = path.with_name(f"{path.name}.{secrets.token_hex(6)}")
    with suppress(OSError):
        is_new = not path.exists()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            temporary.write_bytes(_checksum(key, code) + code)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)
        if is_new or not limit():  # looking at every file takes longer than writing one
            _shrink_to(limit())


def usage() -> tuple[int, int]:
    """The number of files, and their bytes."""
    sizes = [size for _, size, _ in _files()]
    return len(sizes), sum(sizes)


def clear() -> int:
    """Returns the number of files removed."""
    return _shrink_to(-1)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _files() -> list[tuple[float, int, str]]:
    """Last use, size and path."""
    found = []
    with suppress(OSError), os.scandir(folder()) as entries:
        for entry in entries:
            with suppress(OSError):
                if _OURS.fullmatch(entry.name):
                    found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return found


def _shrink_to(room: int) -> int:
    files = sorted(_files())
    used, removed = sum(size for _, size, _ in files), 0
    for _, size, path in files:
        if used <= room:
            break
        with suppress(OSError):
            os.unlink(path)
            used, removed = used - size, removed + 1
    return removed
