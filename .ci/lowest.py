"""Pins the dependencies, and those of the extras named, to the lowest that pyproject.toml allows.

A bound such as 1.2 stands for its series, since there may be no release 1.2.0.
"""

import re
import sys
import tomllib
from pathlib import Path

project = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]
for requirement in project["dependencies"] + extras:
    print(re.sub(r">=([\w.]+)[^;]*", r"==\1.*", requirement))
