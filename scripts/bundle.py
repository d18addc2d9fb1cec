"""Copies programs, their libraries and the libraries' licences into a folder that can be moved."""

import argparse
import json
import re
import shutil
import subprocess
from pathlib import Path

# The simulator takes this one's place by its name.
CUDA_RUNTIME = "libcudart.so.13"
CUDA_NOTICE = f"{CUDA_RUNTIME} is NVIDIA's, under https://docs.nvidia.com/cuda/eula/\n"

OWN_LIBRARIES = "$ORIGIN/../lib"
# Where pip puts cuBLASLt. Outside site-packages, that folder could be anybody's.
NVIDIAS_WHEELS = "$ORIGIN/../../nvidia/cu13/lib"


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def libraries_of(programs: list[Path], toolchain: Path) -> dict[str, Path]:
    """By the names that they are loaded by, without glibc's."""
    listing = output_of("env", "--unset=LD_LIBRARY_PATH", "ldd", *programs)
    found = {name: Path(path) for name, path in re.findall(r"(\S+) => (.+) \(0x", listing)}
    return {
        name: path.resolve()
        for name, path in found.items()
        if name == CUDA_RUNTIME or path.resolve().is_relative_to(toolchain)
    }


def own_name(library: str) -> str:
    """So that no namesake on a user's LD_LIBRARY_PATH, such as an older libstdc++, is taken."""
    return library if library == CUDA_RUNTIME else library.replace(".so", "-lossd.so", 1)


def copy_code(
    source: Path, target: Path, libraries: dict[str, Path], toolchain: Path, search: str
) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.name == CUDA_RUNTIME:  # Its licence allows no change.
        shutil.copy(source, target)
        return
    (strip,) = toolchain.glob("bin/*-strip")
    output_of(strip, "--strip-unneeded", "-o", target, source)
    changes = ["--set-soname", target.name] if target.parent.name == "lib" else []
    for name in libraries:
        changes += ["--replace-needed", name, own_name(name)]
    output_of("patchelf", *changes, target)
    output_of("patchelf", "--set-rpath", search, target)


def copy_licences(libraries: dict[str, Path], toolchain: Path, folder: Path) -> None:
    if CUDA_RUNTIME in libraries:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "cuda.txt").write_text(CUDA_NOTICE)
    header_only = {"cpp-httplib", "nlohmann_json"}
    for record in toolchain.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        files = {toolchain / name for name in package["files"]}
        if package["name"] in header_only or files & set(libraries.values()):
            for texts in Path(package["extracted_package_dir"]).glob("*/licenses"):
                shutil.copytree(texts, folder / package["name"], dirs_exist_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("toolchain", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("programs", type=Path, nargs="+")
    parser.add_argument("--for-wheel", action="store_true", help="also look in NVIDIA's wheels")
    args = parser.parse_args()
    search = f"{OWN_LIBRARIES}:{NVIDIAS_WHEELS}" if args.for_wheel else OWN_LIBRARIES
    folder, toolchain = args.folder, args.toolchain.resolve()
    libraries = libraries_of(args.programs, toolchain)
    for program in args.programs:
        copy_code(program, folder / "bin" / program.name, libraries, toolchain, search)
    for name, path in libraries.items():
        copy_code(path, folder / "lib" / own_name(name), libraries, toolchain, OWN_LIBRARIES)
    copy_licences(libraries, toolchain, folder / "licences")


if __name__ == "__main__":
    main()
