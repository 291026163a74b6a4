"""Prints the lowest version that pyproject.toml allows of the dependencies and the extras named."""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]
for requirement in project["dependencies"] + extras:
    print(re.sub(r">=([\w.]+)[^;]*", r"==\1", requirement))
