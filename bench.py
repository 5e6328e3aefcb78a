#!/usr/bin/env python3
"""Measure wikimap on a vault: time, memory, recall and MRR, and how they scale.

    python3 bench.py --root golden/vault --cold --queries golden/queries.tsv
    python3 bench.py --root VAULT --scale 10

Each command runs as a whole process, from cached bytecode. --cold and --scale work on a copy.
"""

from __future__ import annotations

import argparse
import json
import py_compile
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple, Sequence

import wikimap

DEFAULT_QUERIES = ("how do I get started?", "what happens when something fails", "settings")
WHOLE_VAULT_COMMANDS = ("map --print", "fix-links", "doctor", "clusters", "lint", "suggest")
SETTLE_SECONDS = 2.1  # younger files are hashed again on every run
# The process reports its own peak: the one that the system gives a parent includes the parent's.
PROGRAM = """
import os, sys
sys.path[0] = sys.argv.pop(1)
import wikimap
wikimap.main()
if os.path.exists("/proc/self/status"):
    import resource
    own = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    workers = wikimap.worker_count() if "concurrent.futures" in sys.modules else 1
    print("peak", own + workers * resource.getrusage(resource.RUSAGE_CHILDREN)[2], file=sys.stderr)
"""


class Case(NamedTuple):
    query: str
    expected: str  # a part of the right path


class Run(NamedTuple):
    seconds: float
    megabytes: float  # the peaks of the process and its workers, added up; 0 except on Linux
    output: str


def read_cases(path: Path) -> list[Case]:
    """Lines of query, tab, expected path. Empty lines and # comments are skipped."""
    cases = []
    for number, line in enumerate(wikimap.decode(path.read_bytes()).split("\n"), 1):
        cells = [cell.strip() for cell in line.strip().split("\t") if cell.strip()]
        if cells and not cells[0].startswith("#"):
            if len(cells) != 2:
                sys.exit(f"{path}:{number}: expected a query, one tab, and a part of a path")
            all_quoted = cells[1].startswith('"')
            cases.append(Case(*(_unquoted(cell, all_quoted) for cell in cells)))
    if not cases:
        sys.exit(f"{path} has no queries")
    return cases


def _unquoted(cell: str, all_quoted: bool) -> str:
    """A spreadsheet doubles the quotes in a cell, and puts the cell in quotes."""
    is_quoted = cell[0] == cell[-1] == '"' and (all_quoted or '""' in cell)
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def run(root: Path, *arguments: str) -> Run:
    folder = str(Path(wikimap.__file__).parent)
    command = [sys.executable, "-c", PROGRAM, folder, "--root", str(root), *arguments]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if not done.stdout:
        sys.exit(f"`wikimap {' '.join(arguments)}` failed: {done.stderr}")
    kilobytes = done.stderr.rpartition("peak ")[2].strip() if "peak " in done.stderr else 0
    return Run(time.perf_counter() - began, int(kilobytes) * 1024 / 1e6, done.stdout)


def report(label: str, runs: Sequence[Run]) -> float:
    seconds, megabytes = statistics.median(r.seconds for r in runs), max(r.megabytes for r in runs)
    print(f"{label:22} {seconds * 1000:9,.0f} ms {megabytes:6.0f} MB", flush=True)
    return seconds


def report_ranking(cases: Sequence[Case], runs: Sequence[Run]) -> None:
    ranks = []
    for case, found in zip(cases, runs):
        paths = [wikimap.composed(hit["path"]) for hit in json.loads(found.output)["results"]]
        expected = wikimap.composed(case.expected).replace("\\", "/")
        ranks.append(next((n for n, path in enumerate(paths, 1) if expected in path), float("inf")))
        if ranks[-1] > 5:
            print(f"  miss: {case.query} -> {case.expected}")
    recalls = (f"recall@{k} {statistics.mean(rank <= k for rank in ranks):.3f}" for k in (1, 5, 10))
    print(
        *recalls,
        f"MRR {statistics.mean(1 / rank for rank in ranks):.3f}",
        f"({len(ranks)} queries)",
    )


def measure(root: Path, cases: Sequence[Case], commands: Sequence[str]) -> dict[str, float]:
    """Print each measure as it is taken, and return the times."""
    is_cold = not (root / ".wikimap" / "index.db").exists()
    time.sleep(SETTLE_SECONDS if is_cold else 0)
    first = run(root, "update")
    print(first.output.splitlines()[0])
    times = {"build": report("build", [first])} if is_cold else {}
    times["update"] = report("update, no change", [run(root, "update") for _ in range(5)])
    queries = [case.query for case in cases] or DEFAULT_QUERIES * 3
    for label in "search --no-refresh", "search":
        runs = [run(root, *label.split(), "--json", "-n", "10", "--", query) for query in queries]
        times[label] = report(label, runs)
    for command in commands:
        times[command] = report(command, [run(root, *command.split())])
    print(f"{'index':22} {(root / '.wikimap' / 'index.db').stat().st_size / 1e6:19.1f} MB")
    if cases:
        report_ranking(cases, runs)
    return times


def copy_vault(root: Path, target: Path, mark: str = "") -> Path:
    """A copy without its index. A mark is added to each note, so that its hash differs."""
    shutil.copytree(root, target, ignore=shutil.ignore_patterns("index.db*", ".git"), symlinks=True)
    for note in target.rglob("*.md") if mark else ():
        if note.is_file() and not note.is_symlink():
            note.write_bytes(note.read_bytes() + f"\n{mark}\n".encode())
    return target


def measure_scale(root: Path, scratch: Path, copies: int, cases: Sequence[Case]) -> None:
    single = measure(copy_vault(root, scratch / "one"), cases, WHOLE_VAULT_COMMANDS)
    for number in range(copies):
        copy_vault(root, scratch / "many" / f"copy-{number}", f"Copy {number}.")
    print()
    many = measure(scratch / "many", [Case(case.query, "") for case in cases], WHOLE_VAULT_COMMANDS)
    print(f"\n{copies} copies take, as a multiple of one:")
    for label, seconds in many.items():
        print(f"{label:22} {seconds / single[label]:9.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--root", type=Path, required=True, help="the vault")
    parser.add_argument("--cold", action="store_true", help="also time a build from nothing")
    parser.add_argument("--queries", type=Path, help="lines of query<TAB>expected-path-substring")
    parser.add_argument("--scale", type=int, metavar="N", help="compare with N altered copies")
    args = parser.parse_args()
    if not args.root.is_dir() or (args.queries and not args.queries.is_file()):
        parser.error("--root must be a folder, and --queries a file")
    cases = read_cases(args.queries) if args.queries else []
    py_compile.compile(wikimap.__file__)
    with tempfile.TemporaryDirectory() as scratch:
        if args.scale:
            measure_scale(args.root, Path(scratch), args.scale, cases)
        else:
            root = copy_vault(args.root, Path(scratch) / "vault") if args.cold else args.root
            measure(root, cases, ())


if __name__ == "__main__":
    main()
