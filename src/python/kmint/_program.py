"""The wheel's `kmint` command, which runs the program that is installed beside the extension."""

import os
import signal
import sys
from pathlib import Path

from . import _native


def main() -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(Path(_native.__file__).parent / "bin" / "kmint", sys.argv)
