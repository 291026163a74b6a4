"""Prints the project's dependencies, for pip to fetch for another platform."""

import tomllib
from pathlib import Path

text = (Path(__file__).absolute().parents[2] / "pyproject.toml").read_text(encoding="utf-8")
print(*tomllib.loads(text)["project"]["dependencies"], sep="\n")
