"""Starts the command line, so that Ctrl-C or SIGTERM ends it cleanly at any moment. It imports nothing slow first."""

import math
import os
import signal
import time
from typing import NoReturn

# An impatient second press, or a launcher that passes the first one on, must not cut the clean-up short.
_CLEAN_UP_SECONDS = 1.0


class Interrupts:
    """A signal handler. Before a command's work begins there is nothing to clean up, so it ends the process at once.

    During the work it raises KeyboardInterrupt, so that partial files are removed and finished results are saved.
    """

    def __init__(self) -> None:
        self.status = 0
        self._is_working = False
        self._raised_at = -math.inf

    def begin_work(self) -> None:
        import torch  # noqa: F401  # PyTorch aborts the process if an exception interrupts its import

        self._is_working = True

    def __call__(self, number: int, _frame: object) -> None:
        self.status = max(self.status, 128 + number)
        if not self._is_working:
            _exit_interrupted(self.status)
        if time.monotonic() > self._raised_at + _CLEAN_UP_SECONDS:
            self._raised_at = time.monotonic()
            raise KeyboardInterrupt


def main() -> None:
    interrupts = Interrupts()
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) in (signal.default_int_handler, signal.SIG_DFL):  # a background job ignores Ctrl-C
            signal.signal(number, interrupts)
    try:
        from pointattn.cli import app

        app(prog_name="pointattn", obj=interrupts.begin_work)
    except KeyboardInterrupt:
        _exit_interrupted(interrupts.status)
    except SystemExit as stop:  # a command cannot tell the two signals apart
        raise SystemExit(stop.code and (interrupts.status or stop.code)) from None
    finally:  # the command is over, and an interrupted exit handler would print a traceback
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _exit_interrupted(status: int) -> NoReturn:
    os.write(2, b"interrupted\n")
    os._exit(status)


if __name__ == "__main__":
    main()
