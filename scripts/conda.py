"""Installs the packages that requirements/conda.ini pins, from conda-forge, or pins newer ones."""

import argparse
import asyncio
import configparser
import os
import sys
from pathlib import Path

import rattler

PINS = Path(__file__).resolve().parent.parent / "requirements/conda.ini"
# Not this machine's, so that the pins hold on every machine that the wheel runs on.
OLDEST_SYSTEM = {"__glibc": "2.28", "__linux": "4.18", "__unix": "0"}


def solve(specs: list[str]) -> list[rattler.RepoDataRecord]:
    build = rattler.BuildString("0")
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), build)
        for name, version in OLDEST_SYSTEM.items()
    ]
    return asyncio.run(rattler.solve(["conda-forge"], specs, virtual_packages=system))


def install(pinned: str, prefix: Path) -> None:
    stamp = prefix / "pinned"
    if stamp.exists() and stamp.read_text() == pinned:
        return
    print(f"==> Installing from conda-forge, into {prefix}", file=sys.stderr)
    stamp.unlink(missing_ok=True)
    records = solve(pinned.strip().splitlines())
    asyncio.run(rattler.install(records, prefix, prefix.parent / "packages", show_progress=False))
    stamp.write_text(pinned)


def update(sections: configparser.ConfigParser, name: str) -> None:
    records = solve(sections[name]["wanted"].split())
    pins = sorted(f"\n{each.name.normalized} =={each.version} {each.build}" for each in records)
    sections[name]["pinned"] = "".join(pins)
    heading = PINS.read_text().partition("\n[")[0]
    with PINS.open("w") as file:
        print(heading, file=file)
        sections.write(file, space_around_delimiters=False)


def main() -> None:
    sections = configparser.ConfigParser()
    sections.read(PINS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["install", "update"])
    parser.add_argument("section", choices=sections.sections())
    parser.add_argument("cache", type=Path, help="holds a folder for each section")
    args = parser.parse_args()
    if args.action == "update":
        update(sections, args.section)
    install(sections[args.section]["pinned"], args.cache / args.section)


if __name__ == "__main__":
    main()
    os._exit(0)  # rattler's threads may outlive the interpreter, and then crash its usual exit.
