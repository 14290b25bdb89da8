"""tqdm, without the monitor thread that it would leave running in the caller's process."""

from typing import TYPE_CHECKING, Any

from tqdm import tqdm

if TYPE_CHECKING:
    ProgressBar = tqdm[Any]
else:
    ProgressBar = type("ProgressBar", (tqdm,), {"monitor_interval": 0})
