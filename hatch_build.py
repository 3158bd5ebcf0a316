"""Compiles the native kernels into the wheel where there is a C++ compiler. Without one, the build goes on."""

import runpy
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NATIVE = Path(__file__).parent / "rsjax" / "native"
BUILD = runpy.run_path(str(NATIVE / "build.py"))


class KernelsHook(BuildHookInterface):
    def dependencies(self) -> list[str]:
        """The kernels need jaxlib's headers. They run on that jaxlib and later ones, so the oldest is best."""
        if BUILD["compiler"]() is None:
            return []
        return ["jaxlib==0.10.1" if sys.version_info < (3, 15) else "jaxlib"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        try:
            library = BUILD["build"](NATIVE if version == "editable" else Path(self.scratch.name))
        except BUILD["BuildError"] as error:
            self.app.display_warning(f"rsjax is built without its native kernels: {error}")
            return
        if version != "editable":
            build_data["force_include"][str(library)] = f"rsjax/native/{library.name}"
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
