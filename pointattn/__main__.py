"""Starts the command line, so that Ctrl-C or SIGTERM ends it cleanly at any moment. It imports nothing slow first."""

import math
import os
import signal
import time
from types import FrameType
from typing import NoReturn

# An impatient second press, or a launcher that passes the first one on, must not cut the clean-up short.
_CLEAN_UP_SECONDS = 1.0
_RETRY_SECONDS = 0.05
_CTRL_C_STATUS = 128 + signal.SIGINT


class Interrupts:
    """A signal handler that raises no exception inside an import, where PyTorch would abort or Python ignore it."""

    def __init__(self) -> None:
        self._raised_at = -math.inf
        self.status = _CTRL_C_STATUS

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            self.status = 128 + number
        importer = _outermost_importer(frame)
        if importer and (importer.f_globals is globals() or importer.f_globals.get("__package__") == "pointattn.cli"):
            _exit_interrupted(self.status)  # a command imports before it begins, so there is nothing to clean up
        if importer and hasattr(signal, "setitimer"):
            signal.signal(signal.SIGALRM, self)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)
        elif time.monotonic() > self._raised_at + _CLEAN_UP_SECONDS:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt


def main() -> None:
    interrupts = Interrupts()
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):  # a background job ignores Ctrl-C
            signal.signal(number, interrupts)
    try:
        from pointattn.cli import app

        app(prog_name="pointattn")
    except KeyboardInterrupt:
        _exit_interrupted(interrupts.status)
    except SystemExit as stop:  # the commands report every interrupt as Ctrl-C
        raise SystemExit(interrupts.status if stop.code == _CTRL_C_STATUS else stop.code) from None
    finally:  # the command is over, and an interrupted exit handler would print a traceback
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_REAL, 0)


def _outermost_importer(frame: FrameType | None) -> FrameType | None:
    importer = None
    while frame is not None:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            importer = frame.f_back
        frame = frame.f_back
    return importer


def _exit_interrupted(status: int) -> NoReturn:
    os.write(2, b"interrupted\n")
    os._exit(status)


if __name__ == "__main__":
    main()
