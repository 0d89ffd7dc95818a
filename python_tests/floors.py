"""Prints each requirement that users meet, pinned at the lowest version that it admits."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
requirements = project["dependencies"]
requirements += [line for name in extras.keys() - {"dev", "peer"} for line in extras[name]]
print("\n".join(sorted({line.replace(">=", "==") for line in requirements})))
