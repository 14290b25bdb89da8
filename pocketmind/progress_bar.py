"""tqdm, without the monitor thread that it would leave running in the caller's process."""

import sys
import threading
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    ProgressBar = tqdm[Any]
else:
    ProgressBar = type("ProgressBar", (tqdm,), {"monitor_interval": 0})
ProgressBar.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leave behind


def is_watched() -> bool:
    """Whether stderr is a terminal or a notebook's cell, which can redraw a line. A log file cannot."""
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
