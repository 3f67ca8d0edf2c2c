"""Ctrl-C ends the command at once, even inside a driver or a kernel that Python cannot leave.

Python runs a signal's handler only between its own instructions, but at once writes the signal's
number to its wakeup file. A thread watches that file.
"""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from fusewright.files.partial import abandon

CLEANUP_SECONDS = 0.5
"""How long the main thread gets to unwind, before a watching thread ends the process."""
_SHOW_CURSOR = b"\x1b[?25h\n"


@contextmanager
def interruptible() -> Iterator[None]:
    pressed = threading.Event()

    def handle(*_: object) -> NoReturn:
        pressed.set()
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.set_wakeup_fd(_watched_file(1, threading.Event()))
        signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        # Any exception counts, because an interrupted import may turn Ctrl-C into another.
        if pressed.is_set():
            _exit_now()


@contextmanager
def stoppable() -> Iterator[None]:
    """Ctrl-C ends only this block. If the block is stuck, a second one ends the command."""
    left = threading.Event()

    def handle(*_: object) -> None:
        if not left.is_set() and not isinstance(sys.exception(), KeyboardInterrupt):
            raise KeyboardInterrupt

    usual_file = signal.set_wakeup_fd(file := _watched_file(2, left))
    usual = signal.signal(signal.SIGINT, handle)
    try:
        with suppress(KeyboardInterrupt):
            yield
    finally:
        left.set()
        signal.signal(signal.SIGINT, usual)
        signal.set_wakeup_fd(usual_file)
        os.close(file)


@contextmanager
def wakeup_kept() -> Iterator[None]:
    """Goes around an event loop, which takes the wakeup file for itself and leaves none."""
    file = signal.set_wakeup_fd(-1)
    try:
        yield
    finally:
        signal.set_wakeup_fd(file)


def _watched_file(presses: int, left: threading.Event) -> int:
    """A wakeup file. After so many presses of Ctrl-C the process ends, unless `left` is set."""
    signals, wake = os.pipe()
    os.set_blocking(wake, False)

    def watch() -> None:
        with open(signals, "rb", buffering=0) as numbers:
            pressed = (x for x in iter(lambda: numbers.read(1), b"") if x[0] == signal.SIGINT)
            for count, _ in enumerate(pressed, 1):
                if count >= presses and not left.wait(CLEANUP_SECONDS):
                    _exit_now()

    threading.Thread(target=watch, daemon=True).start()
    return wake


def _exit_now() -> NoReturn:
    """Exits without waiting for other threads."""
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    abandon()
    os._exit(128 + signal.SIGINT)
