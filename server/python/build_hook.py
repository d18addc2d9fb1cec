"""Has pip and Hatch build the server, for its wheel."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildServer(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        shutil.rmtree(root / "build/bundle", ignore_errors=True)
        for command in (
            ["scripts/setup", "cuda"],
            ["scripts/bundle", "build/bundle", "--for-wheel"],
        ):
            subprocess.run(command, cwd=root, env={**os.environ, "PATH": path}, check=True)
        build_data["force_include"][str(root / "build/bundle")] = "lossd_server"
        build_data["pure_python"] = False
        # The toolchain's sysroot has this glibc.
        build_data["tag"] = f"py3-none-manylinux_2_28_{platform.machine()}"
