"""The wheel's `kmint` command. It is a package of its own because importing kmint imports PyTorch."""

import os
import shutil
import signal
import sys


def main() -> None:
    program = shutil.which("kmint", path=os.pathsep.join(__path__))  # an editable install has two folders
    assert program, "the wheel installs the program in this package"
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    os.execv(program, sys.argv)
