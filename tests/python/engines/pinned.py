"""The engines' pinned versions, without their binaries.

KMINT_ENGINES names a folder into which pip may download them (330 MB, once).
"""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

needs_sources = pytest.mark.skipif(not os.environ.get("KMINT_ENGINES"), reason="KMINT_ENGINES is not set")


def _pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--quiet", "--only-binary=:all:"], check=True)


def _filled_once(name, fill):
    folder = Path(os.environ["KMINT_ENGINES"], name)
    if not (folder / "filled").exists():
        fill(folder)
        (folder / "filled").touch()
    return folder


def site_of(engine):
    """A folder with the text files of the engine's wheel."""

    def fill(site):
        wanted = f"{engine.package}=={engine.pinned_version}"
        _pip("download", "--no-deps", "--python-version=3.12", "-d", site, wanted)
        (path,) = site.glob("*.whl")
        with zipfile.ZipFile(path) as wheel:
            kept = ".py", ".cuh", ".h", ".json", "METADATA"
            wheel.extractall(site, [name for name in wheel.namelist() if name.endswith(kept)])
        path.unlink()

    return _filled_once(f"{engine.package}-{engine.pinned_version}", fill)


def dependencies():
    """A folder with the packages that must really work for SGLang to build a model."""
    minor = int(torch.__version__.split(".")[1])

    def fill(site):
        _pip("install", "--upgrade", "--no-warn-conflicts", "--target", site, "msgspec", "pillow", "psutil")
        _pip("install", "--upgrade", "--no-deps", "--target", site, f"torchvision==0.{minor + 15}.*")

    return _filled_once(f"dependencies-{sys.implementation.cache_tag}-torch-2.{minor}", fill)
