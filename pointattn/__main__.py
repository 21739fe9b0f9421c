"""Starts the command line, so that Ctrl-C ends it cleanly at any moment. It imports nothing slow before that holds."""

import math
import os
import signal
import time
from types import FrameType
from typing import NoReturn

# An impatient second press, or a launcher that passes the first one on, must not cut the clean-up short.
_CLEAN_UP_SECONDS = 1.0
_RETRY_SECONDS = 0.05


class Interrupts:
    """A signal handler that raises no exception inside an import, where PyTorch would abort or Python ignore it."""

    def __init__(self) -> None:
        self._raised_at = -math.inf

    def __call__(self, number: int, frame: FrameType | None) -> None:
        importer = _outermost_importer(frame)
        if importer and (importer.f_globals is globals() or importer.f_globals.get("__package__") == "pointattn.cli"):
            _exit_interrupted()  # a command imports before it begins, so there is nothing to clean up
        if importer and hasattr(signal, "setitimer"):
            signal.signal(signal.SIGALRM, self)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        elif time.monotonic() > self._raised_at + _CLEAN_UP_SECONDS:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a background job ignores it
        signal.signal(signal.SIGINT, Interrupts())
    try:
        from pointattn.cli import app

        app(prog_name="pointattn")
    except KeyboardInterrupt:
        _exit_interrupted()
    finally:  # the command is over, and an interrupted exit handler would print a traceback
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_REAL, 0)


def _outermost_importer(frame: FrameType | None) -> FrameType | None:
    importer = None
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            importer = frame.f_back
        frame = frame.f_back
    return importer


def _exit_interrupted() -> NoReturn:
    os.write(2, b"interrupted\n")
    os._exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
