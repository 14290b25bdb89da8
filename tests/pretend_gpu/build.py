"""Compiling device.cpp against the installed torch, once."""

import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("device.cpp")


def built_library():
    """Without importing torch, which must come after the library."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    key = hashlib.sha256(SOURCE.read_bytes() + f"{torch} {importlib.metadata.version('torch')}".encode())
    library = Path(tempfile.gettempdir()) / f"pocketmind-{os.getuid()}-{key.hexdigest()[:16]}.so"
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch}/include", f"-L{torch}/lib"]
            flags += ["-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run(["g++", SOURCE, "-o", library.with_suffix(".partial"), *flags], check=True)
            library.with_suffix(".partial").rename(library)
    return library
