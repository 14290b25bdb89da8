"""The learning rate over a run, as a share of its peak."""

import math

DECAY_SHARE = 0.6


def rate_share(
    schedule: str, step: int, warmup_steps: int, total_steps: int, time_used: float = 0.0
) -> float:
    """`step` counts from 1. `time_used`, the share of --max_minutes gone, takes over if it is ahead."""
    peak_step = max(1, min(warmup_steps, total_steps))
    warm = min(1.0, max(step / peak_step, 10 * time_used))
    if schedule == "cosine":  # down to a tenth
        progress = min(1.0, max(0.0, (step - peak_step) / max(1, total_steps - peak_step), time_used))
        return warm * (0.55 + 0.45 * math.cos(math.pi * progress))
    # Hold the peak, then fall in a straight line that would reach zero one step after the last.
    progress = min(1.0, max((step - 1) / total_steps, time_used))
    return warm * min(1.0, (1 - progress) / DECAY_SHARE)
