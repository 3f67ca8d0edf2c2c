"""Ctrl-C ends the command at once, even inside a driver or a kernel that Python cannot leave."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

TO_TIDY_UP = 0.5
"""Seconds."""
_SHOW_CURSOR = b"\x1b[?25h\n"


@contextmanager
def interruptible() -> Iterator[None]:
    pressed = threading.Event()

    def handle(*_: object) -> NoReturn:
        pressed.set()
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        signal.signal(signal.SIGINT, handle)
        threading.Thread(target=_watch, args=[signals], daemon=True).start()
    try:
        yield
    finally:
        # Whatever is raised: an import that is cut short may turn it into another error.
        if pressed.is_set():
            _leave()


def _watch(signals: int) -> None:
    while os.read(signals, 1)[0] != signal.SIGINT:
        pass
    time.sleep(TO_TIDY_UP)
    _leave()


def _leave() -> NoReturn:
    """Without waiting for other threads."""
    if os.isatty(2):
        os.write(2, _SHOW_CURSOR)
    os._exit(128 + signal.SIGINT)
