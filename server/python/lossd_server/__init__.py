"""The programs lossd and lossctl, with their libraries. `lossd.serve()` starts the first."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

PROGRAMS = Path(__file__).parent / "bin"


def _become(name: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(PROGRAMS / name, [name, *sys.argv[1:]])


def lossd() -> NoReturn:
    _become("lossd")


def lossctl() -> NoReturn:
    _become("lossctl")
