"""Which build of torch suits this machine's NVIDIA card. The set-up scripts ask before torch is installed."""

import subprocess
import sys
from typing import NamedTuple

_INDEX = "https://download.pytorch.org/whl"
# A build, the oldest driver that runs it, and the compute capabilities that it has kernels for.
_BUILDS = (("cu130", 580, 7.5, 99.0), ("cu126", 525, 5.0, 9.0))


class Card(NamedTuple):
    name: str
    capability: float
    driver: int


def find_card() -> Card | None:
    """The oldest card that the driver reports, since the build must suit them all."""
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        lines = subprocess.run(
            query, capture_output=True, text=True, timeout=30, check=True
        ).stdout.splitlines()
        rows = [line.rsplit(", ", 2) for line in lines]
        cards = [
            Card(name, float(capability), int(driver.split(".")[0])) for name, capability, driver in rows
        ]
    except (OSError, ValueError, subprocess.SubprocessError):  # no driver, or one too old to answer this
        return None
    return min(cards, key=lambda card: card.capability, default=None)


def build_for(card: Card) -> str | None:
    suited = (
        name
        for name, driver, low, high in _BUILDS
        if card.driver >= driver and low <= card.capability <= high
    )
    return next(suited, None)


def pip_arguments(card: Card | None, version: str, platform: str = sys.platform) -> list[str]:
    """For `pip install`, where PyPI's torch would not do: it is built for CUDA 13, or on Windows for none."""
    build = build_for(card) if card else None
    if build is None or (build == "cu130" and platform != "win32"):
        return []
    return _from_pytorch(build, version)


def remedy(card: Card | None, version: str) -> str:
    """What to do about an installed torch that cannot use the card."""
    if card is None:
        return "nvidia-smi lists no usable card. Update the NVIDIA driver, to version 580 or later."
    build = build_for(card)
    if build and version.endswith(f"+{build}"):
        return "This is the right build for it. Check CUDA_VISIBLE_DEVICES, or restart after a driver update."
    if build:
        line = " ".join(_from_pytorch(build, version.partition("+")[0]))
        return f"For the {card.name} with driver {card.driver}, upgrade pip and run: pip install {line}"
    drivers = [driver for _, driver, low, high in _BUILDS if low <= card.capability <= high]
    if not drivers:
        return f"No current torch supports the {card.name}. Use --device cpu."
    return f"The NVIDIA driver is version {card.driver}. Update it to {min(drivers)} or later."


def has_kernels(capability: tuple[int, int], architectures: list[str]) -> bool:
    """A binary (sm_86) runs on later cards of its own generation; PTX (compute_90) on any later card."""
    for architecture in architectures:
        kind, _, digits = architecture.partition("_")
        built = divmod(int(digits.rstrip("af")), 10)
        if built <= capability and (kind == "compute" or built[0] == capability[0]):
            return True
    return False


def _from_pytorch(build: str, version: str) -> list[str]:
    return [f"torch=={version}+{build}", "--index-url", f"{_INDEX}/{build}"]  # the + replaces any other build
