"""Runs clang-tidy on every source of a finished Ninja build, except those that passed as they are.

Usage: tidy.py BUILD_DIR CACHE_DIR TOOLCHAIN
"""

import functools
import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIDY = "clang-tidy"
ROOT = Path(__file__).resolve().parent.parent
CUDA_AS_CPP = ROOT / "scripts/cuda_as_cpp.h"
# The standard library that the build used, and not the system's.
(SYSROOT,) = Path(sys.argv[3]).glob("*/sysroot")
LIBRARY = [f"--gcc-toolchain={sys.argv[3]}", f"--sysroot={SYSROOT}"]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def anywhere(text: bytes) -> bytes:
    """Without the checkout's path, so that checkouts share the cache."""
    return text.replace(bytes(ROOT), b"")


@functools.cache
def digest_of(path: Path) -> bytes:
    return hashlib.sha256(anywhere(path.read_bytes())).digest()


def inputs_by_object(build: Path) -> dict[str, list[Path]]:
    """Every file that the compiler read for each object, as Ninja recorded it."""
    inputs = {}
    for record in output_of("ninja", "-C", build, "-t", "deps").split("\n\n"):
        heading, *files = record.splitlines() or [""]
        inputs[heading.partition(":")[0]] = [build / file.strip() for file in files]
    return inputs


def clang_flags(source: Path, command: list[str]) -> list[str]:
    if source.suffix != ".cu":
        return command[1 : command.index("-o")]
    toolkit = Path(command[0]).resolve().parent.parent
    kept = [word for word in command if word.startswith(("-I", "-D", "-std="))]
    return [*kept, f"-isystem{toolkit}/include", f"-include{CUDA_AS_CPP}", "-xc++"]


def check(source: Path, command: list[str], inputs: list[Path], build: Path, cache: Path) -> bool:
    command = [word for word in command if word != "-Werror"]
    configs = [folder / ".clang-tidy" for folder in source.parents if folder.is_relative_to(ROOT)]
    key = hashlib.sha256(anywhere(" ".join(command).encode()))
    for path in [*inputs, *filter(Path.exists, configs)]:
        key.update(digest_of(path))
    passed = cache / key.hexdigest()
    if passed.exists():
        return True
    flags = clang_flags(source, command)
    result = subprocess.run(
        [TIDY, "--quiet", source, "--", *flags, "-Wno-unknown-warning-option", *LIBRARY],
        cwd=build,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode == 0:
        passed.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    cache = Path(sys.argv[2]) / hashlib.sha256(output_of(TIDY, "--version").encode()).hexdigest()
    cache.mkdir(parents=True, exist_ok=True)
    inputs = inputs_by_object(build)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        checks = []
        for entry in json.loads((build / "compile_commands.json").read_text()):
            source, command = Path(entry["file"]), shlex.split(entry["command"])
            if not source.name.endswith(".pb.cc"):
                read = inputs[command[command.index("-o") + 1]]
                checks.append(pool.submit(check, source, command, read, build, cache))
    failures = sum(not future.result() for future in checks)
    print(f"clang-tidy: {failures} of {len(checks)} sources have findings")
    return 1 if failures or not checks else 0


if __name__ == "__main__":
    sys.exit(main())
