"""The time and peak memory of `ctrlkit data build` on N rows. Other options go to that command.

python benchmarks/building.py 100000 1000000 --texts dolly-15k.jsonl
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from ctrlkit.core.messages import user_text
from ctrlkit.core.terminal import format_table
from ctrlkit.data.building.folder import TRAIN, read_manifest
from ctrlkit.data.reading import read_rows
from ctrlkit.data.starter_set import starter_rows


def write_source(path: Path, rows: list, count: int) -> None:
    """The rows over and over. A number in each prompt keeps them from being dropped as duplicates."""
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(islice(cycle(rows), count)):
            prompt = f"{number}. {user_text(row.messages)}"
            file.write(json.dumps({"instruction": prompt, "response": row.answer}) + "\n")


def resident_bytes(process: psutil.Process) -> int:
    """Of the process and its workers together. Pages that they share count once for each."""
    with suppress(psutil.NoSuchProcess):
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def watch(command: list) -> tuple[float, int]:
    """Seconds, and the most memory seen in ten looks a second."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, resident_bytes(process))
            time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    return time.perf_counter() - started, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("counts", nargs="+", type=int, metavar="N")
    parser.add_argument("--texts", help="the rows to repeat (default: the starter set)")
    arguments, options = parser.parse_known_args()
    rows = read_rows(arguments.texts) if arguments.texts else starter_rows()
    lines = []
    for count in arguments.counts:
        with TemporaryDirectory() as folder:
            source, output = Path(folder, "source.jsonl"), Path(folder, "built")
            write_source(source, rows, count)
            command = [
                sys.executable,
                "-m",
                "ctrlkit",
                "data",
                "build",
                "--source",
                source,
                "--output",
                output,
            ]
            seconds, peak = watch(command + options)
            manifest = read_manifest(output)
        counts = (count, manifest["language_checks"], manifest["files"][TRAIN]["rows"])
        lines.append([*(f"{n:,}" for n in counts), f"{seconds:.1f}", f"{peak / 1e6:.0f}"])
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}", *options)
    print(format_table(("Rows", "Language checks", "Training rows", "Seconds", "Peak MB"), lines))


if __name__ == "__main__":
    main()
