"""The models of a list such as models.json. Their files are not part of the project."""

import importlib.util
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LIST = Path(__file__).with_name("models.json")


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    peer_path: Path  # the same model as its authors simplified it, where they did
    options: dict[str, Any]  # of recir.onnx.load

    @property
    def is_present(self) -> bool:
        return self.path.is_file() and self.peer_path.is_file()


def listed(folder: Path, source: Path = LIST) -> dict[str, Model]:
    """A file is looked for in the entry's `package` if that is installed, and else in `folder`."""
    models = {}
    for name, entry in json.loads(source.read_text(encoding="utf-8")).items():
        spec = importlib.util.find_spec(entry["package"]) if "package" in entry else None
        home = Path(spec.origin).parent if spec and spec.origin else folder
        paths = (home / entry.get(key, entry["file"]) for key in ("file", "peer_file"))
        options = {key: entry[key] for key in ("state", "shapes", "constants") if key in entry}
        models[name] = Model(name, *paths, options)
    return models
