"""Compiling the kernels. The build hook loads this file alone, so it imports nothing but the standard library."""

import hashlib
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCES = Path(__file__).with_name("src")

# Without fused multiply-adds, every instruction set rounds alike.
_FLAGS = ["-std=c++17", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno"]
_X86_SETS = {"avx2": ["-mavx2"], "avx512": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]}


class BuildError(Exception):
    """The kernels could not be compiled."""


def source() -> str:
    """The text of all the C++ files."""
    return "".join(path.read_text("utf-8") for path in sorted([*SOURCES.glob("*.h"), *SOURCES.glob("*.cc")]))


def library_name() -> str:
    """The file name of the compiled kernels. It holds a hash of their source, so a stale build is never loaded."""
    return f"kernels-{hashlib.sha256(source().encode()).hexdigest()[:12]}.so"


def compiler() -> list[str] | None:
    """The command of the C++ compiler, which the variable CXX can name, or None if there is none."""
    command = shlex.split(os.environ.get("CXX") or "c++")
    return command if os.name == "posix" and shutil.which(command[0]) else None


def build(folder: Path, flags: Sequence[str] = ()) -> Path:
    """Compile the kernels into `folder`, against the headers of the installed jaxlib, and return the library's path."""
    command, jaxlib = compiler(), importlib.util.find_spec("jaxlib")
    if command is None:
        raise BuildError("there is no C++ compiler; install g++ or clang++, or name one in the variable CXX.")
    if jaxlib is None or jaxlib.origin is None:
        raise BuildError("jaxlib, whose headers the kernels need, is not installed.")
    sets = {"baseline": [], **(_X86_SETS if platform.machine() in ("x86_64", "amd64") else {})}
    units = {name: [SOURCES / "kernels.cc", f"-DRSJAX_INSTRUCTIONS={name}", *extra] for name, extra in sets.items()}
    units = {"binding": [SOURCES / "binding.cc", "-isystem", str(Path(jaxlib.origin).with_name("include"))], **units}

    def call(*arguments: object) -> None:
        done = subprocess.run([*command, *_FLAGS, *flags, *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"{command[0]} failed: {done.stderr[-2000:]}")

    target = folder / library_name()
    with tempfile.TemporaryDirectory(dir=folder) as scratch, ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: call("-c", *units[name], "-o", f"{scratch}/{name}.o"), units))
        call("-shared", *(f"{scratch}/{name}.o" for name in units), "-o", f"{scratch}/library")
        for stale in folder.glob("kernels-*.so"):
            stale.unlink()
        Path(scratch, "library").replace(target)
    return target
