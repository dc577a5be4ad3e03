"""The source of the engines' pinned versions.

KMINT_ENGINES names a folder into which pip may download them (300 MB, once).
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

needs_sources = pytest.mark.skipif(not os.environ.get("KMINT_ENGINES"), reason="KMINT_ENGINES is not set")


def site_of(engine):
    """A folder with the Python files of the engine's wheel."""
    site = Path(os.environ["KMINT_ENGINES"], f"{engine.package}-{engine.pinned_version}")
    if not (site / "complete").exists():
        wanted = f"{engine.package}=={engine.pinned_version}"
        options = "--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12"
        subprocess.run([sys.executable, "-m", "pip", "download", *options, "-d", site, wanted], check=True)
        (path,) = site.glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(site, [name for name in wheel.namelist() if name.endswith(".py")])
        path.unlink()
        (site / "complete").touch()
    return site
