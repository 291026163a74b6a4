"""A corrected node's earlier self, whose states it still takes.

The prose key `_formerly` maps a formula to the one that it replaced. A formula that has been edited
since is no longer in it, so an edited node takes no foreign state.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from recir import frontend
from recir.errors import RecirError

KEY = "_formerly"


def former_fingerprint(raw: Mapping[str, Any]) -> str | None:
    """None for a node that was never corrected."""
    replaced = raw.get(KEY)
    if not isinstance(replaced, dict):
        return None

    def earlier(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(earlier, part))
        return replaced.get(part, part) if isinstance(part, str) else part

    sections = {
        key: earlier(raw[key]) for key in ("init", "let", "update", "readout") if key in raw
    }
    try:
        return frontend.fingerprint(frontend.build({**raw, **sections}))
    except RecirError:
        return None
