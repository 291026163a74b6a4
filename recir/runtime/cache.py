"""Object code, plans and imported graphs on disk, a file each.

Any trouble with a file or the folder is a miss. Entries are code that recir runs and can hold a
model's weights, so they are private, and nothing is read that another user could have written.
"""

from __future__ import annotations

import hashlib
import os
import re
import secrets
import stat
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from boltons.fileutils import atomic_save

Kind = Literal["kernel", "plan", "graph"]
KINDS: tuple[Kind, ...] = get_args(Kind)

_DEFAULT_MEGABYTES = 256
_DIGEST = 32  # bytes
_LARGEST = 2**28  # bytes; no kernel is near it
_LARGEST_SHARE = 1 / 3  # of the limit, for one entry
_SHARE_AFTER_EVICTION = 0.9  # so that many writes pass before the next one
# This file has a byte for each KiB in the cache. Processes append to it without a lock.
_TALLY, _TALLY_UNIT = "recir.tally", 1024
# Only files with our own names are ever removed, whatever folder the user points us to.
_OURS = re.compile(rf"[0-9a-f]{{64}}\.({'|'.join(KINDS)})(\.[0-9a-f]{{12}})?")


class _Entry(NamedTuple):
    last_use: float
    size: int
    path: str
    kind: str


def folder() -> Path:
    if chosen := os.environ.get("RECIR_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    import platformdirs

    return platformdirs.user_cache_path("recir", appauthor=False, opinion=False)


def limit() -> int:
    """The most bytes that the cache may hold."""
    try:
        return max(0, int(float(os.environ["RECIR_CACHE_MB"]) * 2**20))
    except (KeyError, ValueError, OverflowError):
        return _DEFAULT_MEGABYTES * 2**20


def is_shared() -> bool:
    """Whether another user can write to the folder, in which case the cache is not used."""
    try:
        return _others_can_write(folder().stat())
    except OSError:
        return False


def read(key: str, kind: Kind = "kernel") -> bytes | None:
    path = folder() / f"{key}.{kind}"
    try:
        if is_shared() or not path.is_file():
            return None
        with path.open("rb") as file:
            status = os.fstat(file.fileno())  # of the open file, which nobody can swap any more
            if _others_can_write(status) or status.st_size > _LARGEST:
                return None
            checksum, content = file.read(_DIGEST), file.read()
    except OSError:
        return None
    if checksum != _checksum(key, content):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction goes by last use
    return content


def write(key: str, content: bytes, kind: Kind = "kernel") -> None:
    """Stores an entry, unless it is so large that it would push out most of the others."""
    path, size, added = folder() / f"{key}.{kind}", _DIGEST + len(content), 0
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_shared():
            return
        if size <= min(_LARGEST, limit() * _LARGEST_SHARE):
            added = size - (path.stat().st_size if path.exists() else 0)
            temporary = f"{path.name}.{secrets.token_hex(6)}"
            with atomic_save(str(path), part_file=temporary, file_perms=0o600) as file:
                file.writelines((_checksum(key, content), content))
        _account_for(max(added, 0))


def usage() -> tuple[Counter[str], int]:
    """The number of entries of each kind, and their bytes."""
    entries = _entries()
    return Counter(entry.kind for entry in entries), sum(entry.size for entry in entries)


def clear() -> Counter[str]:
    """Removes every entry, and returns the number of each kind that was removed."""
    removed = Counter(entry.kind for entry in _entries() if _remove(entry.path))
    _remove(folder() / _TALLY)
    return removed


def _others_can_write(status: os.stat_result) -> bool:
    if sys.platform == "win32":  # its modes say nothing about other users
        return False
    is_foreign = status.st_uid not in (os.geteuid(), 0)
    return is_foreign or bool(status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _account_for(added: int) -> None:
    """Looks at the entries only if the tally is new, or says that the cache is full."""
    path = folder() / _TALLY
    is_new = not path.exists()
    with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as tally:
        tally.write(bytes(-(-added // _TALLY_UNIT)))
        tally.flush()
        if is_new or tally.tell() * _TALLY_UNIT > limit():
            tally.truncate(_evict() // _TALLY_UNIT)


def _evict() -> int:
    """Removes the least recently used entries of a full cache, and returns the bytes left."""
    entries, room = sorted(_entries()), limit() * _SHARE_AFTER_EVICTION
    used = sum(entry.size for entry in entries)
    for entry in entries:
        if used > room and _remove(entry.path):
            used -= entry.size
    return used


def _entries() -> list[_Entry]:
    found = []
    with suppress(OSError), os.scandir(folder()) as files:
        for file in files:
            with suppress(OSError):
                if ours := _OURS.fullmatch(file.name):
                    status = file.stat()
                    found.append(_Entry(status.st_mtime, status.st_size, file.path, ours[1]))
    return found


def _remove(path: str | Path) -> bool:
    with suppress(OSError):
        os.unlink(path)
        return True
    return False
