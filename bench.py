#!/usr/bin/env python3
"""Measure wikimap on a vault: time, memory, recall and MRR, and how they scale.

    python3 bench.py --root golden/vault --cold --queries golden/queries.tsv
    python3 bench.py --root VAULT --scale 10
    python3 bench.py --growth 1000
    python3 bench.py --root VAULT --serve

Each command runs as a whole process, from cached bytecode. --cold, --scale and --serve use a copy.
"""

from __future__ import annotations

import argparse
import datetime
import json
import os
import py_compile
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Callable, Iterator, NamedTuple, Sequence

import wikimap

DEFAULT_QUERIES = ("how do I get started?", "what happens when something fails", "settings")
WHOLE_VAULT_COMMANDS = ("map --print", "fix-links", "doctor", "clusters", "lint", "suggest")
CLIENTS, CALLS = 8, 200
SETTLE_SECONDS = 2.1  # younger files are hashed again on every run
# The process reports its own peak: the one that the system gives a parent includes the parent's.
# It adds that of its pool of workers or, if that is more, that of the child that it forks later.
PROGRAM = """
import os, sys
sys.path[0] = sys.argv.pop(1)
import wikimap
peaks, is_linux = [], os.path.exists("/proc/self/status")
if is_linux:
    import resource
    note_peak = lambda: peaks.append(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    os.register_at_fork(before=note_peak)
wikimap.main()
if is_linux:
    note_peak()
    own = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    workers = wikimap.worker_count() if "concurrent.futures" in sys.modules else 1
    print("peak", own + max(workers * next(filter(None, peaks), 0), peaks[-1]), file=sys.stderr)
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


def post(url: str, tool: str, **arguments: Any) -> Any:
    headers = {"Authorization": "Bearer bench"}
    request = urllib.request.Request(f"{url}/v1/{tool}", json.dumps(arguments).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def timed_runs(work: Callable[[], object]) -> list[Run]:
    runs = []
    for _ in range(21):
        began = time.perf_counter()
        work()
        runs.append(Run(time.perf_counter() - began, 0, ""))
    return runs


def stale_answers(root: Path, url: str, client: int) -> int:
    """Each round rewrites a page, finds it, saves a note on it, and asks for the last two notes."""
    page, stale = f"bench-{client}.md", 0
    for turn in range(CALLS // 4):
        word, question = f"zq{client}x{turn:03}", f"what is kept in bin {client}-{{}}?"
        (root / page).write_text(f"# Bin\n\n{word}\n", "utf-8")
        hits = post(url, "search", query=f'"{word}"')["results"]
        stale += [hit["matched"] for hit in hits[:1]] != [[word]]
        post(url, "note_add", question=question.format(turn), insight=word, sources=[page])
        for asked, expected in (turn - 1, []), (turn, [word]):
            notes = post(url, "search", query=question.format(asked))["notes"]
            stale += [note["insight"] for note in notes] != expected
    return stale


def measure_server(root: Path) -> None:
    """A warm search beside ripgrep; then many clients, while files change and notes are saved."""
    time.sleep(SETTLE_SECONDS)
    run(root, "update")
    with subprocess.Popen(
        [sys.executable, wikimap.__file__, "--root", str(root), "serve", "--port", "0"],
        env={**os.environ, "WIKIMAP_TOKEN": "bench"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    ) as server:
        try:
            url = re.findall(r"http://[\d.:]+", next(iter(server.stdout or ())))[0]
            report("search, served", timed_runs(lambda: post(url, "search", query="sync")))
            if shutil.which("rg"):
                ripgrep = ["rg", "-il", "sync", str(root)]
                report("rg -il", timed_runs(partial(subprocess.run, ripgrep, capture_output=True)))
            before = len(json.loads(run(root, "--json", "notes", "--all").output)["notes"])
            with ThreadPoolExecutor(CLIENTS) as pool:  # any error ends the run
                stale = sum(pool.map(partial(stale_answers, root, url), range(CLIENTS)))
            after = len(json.loads(run(root, "--json", "notes", "--all").output)["notes"])
            lost = before + CLIENTS * CALLS // 4 - after
            print(
                f"{CLIENTS} clients, {CALLS} calls each: {stale} stale answers, {lost} notes lost"
            )
        finally:
            server.terminate()


def _lines(size: int, line: str) -> str:
    return "".join(line.format(n=number) + "\n" for number in range(size))


def _log(size: int) -> str:
    source = {"path": "t.md", "sha": wikimap.sha256(TARGET.encode())}
    note = {"type": "note", "insight": "It is so.", "created": "2026", "sources": [source]}
    return "".join(
        json.dumps({**note, "question": f"Is quokka {n} so?", "key": f"n{n:07}"}) + "\n"
        for n in range(size)
    )


TARGET = "# T\n\nThe quokka lives here.\n"
# Each makes the files of a vault that is large in one way. big.md and t.md are in every one.
AXES: dict[str, Callable[[int], dict[str, str]]] = {
    "headings": lambda n: {"big.md": _lines(n, "## Rule {n}\n\nquokka [up](#rule-{n})\n")},
    "same headings": lambda n: {"big.md": _lines(n, "## Rule\n\nquokka [up](#rule-{n})\n")},
    "blocks": lambda n: {"big.md": _lines(n, "A quokka, as in [[#^b{n}]]. ^b{n}\n")},
    "one paragraph": lambda n: {"big.md": _lines(n, "A quokka `x` ran to [[t]] {n}.")},
    "table rows": lambda n: {"big.md": "| a |\n| - |\n" + _lines(n, "| quokka {n} [[t]] |")},
    "links": lambda n: {"big.md": _lines(n, "- {n} [[t]] [a](t.md) T\n- quokka {n}")},
    "line length": lambda n: {"big.md": "A quokka [[t]], [a](t.md) `x` <b>it's</b> $5 #a. " * n},
    "properties": lambda n: {"big.md": "---\n" + _lines(n, 'k{n}: "[[t]] quokka"') + "---\n"},
    "html": lambda n: {"p.html": "<h2>Quokka</h2><p><a href='t.md'>it's</a></p>" * n},
    "files of one name": lambda n: {
        f"d{x}/index.md": f"# Index\nquokka {x} [[index]] [[t]] [[indx]]\n" for x in range(n // 2)
    },
    "broken links": lambda n: {"big.md": _lines(n, "- [[no quokka {n}]] [a](gone/{n}.md)")},
    "one broken link": lambda n: {"big.md": _lines(n, "- quokka {n} [[gone]] [a](gone.md)")},
    "tasks": lambda n: {"big.md": _lines(n, "- [ ] Feed quokka {n}\n  - [x] Buy {n}")},
    "log entries": lambda n: {"big.md": _lines(n, "## 2025-03-04 {n}\n\n- [ ] Feed the quokka\n")},
    "days": lambda n: {
        f"{datetime.date.fromordinal(730_000 + x)}.md": f"# Day\n- [ ] Feed the quokka {x % 9}\n"
        for x in range(n // 2)
    },
    "backlinks": lambda n: {f"p{x}.md": f"quokka [[t]] [[p{x + 1}]]\n" for x in range(n // 2)},
    "notes": lambda n: {".wikimap/semantics.jsonl": _log(n)},
}
GROWTH_COMMANDS = """\
update
search quokka
search quokka --full
context quokka
outline big -n 0
read big --budget 0
grep quokka -n 0 -C 1
query title:big
map --print --folder .
links t
links big
path big t
related t
suggest
suggest --doc big
fix-links
lint
doctor
clusters
insights
graph
sources
note add --question quokka --insight so --sources big:1-999999
notes
questions
search quokka --sort -date
grep quokka --sort date
tasks -n 0
map
graph --html graph.html
append big --text more
link retarget gone t
merge big other
link add big other
mv t.md u.md --apply
notes --prune"""
TIMED = """
import sys, time
sys.path[0] = sys.argv.pop(1)
import wikimap
wikimap.worker_count = lambda: 1
began = time.process_time()
status = wikimap.main()
print(time.process_time() - began, file=sys.stderr)
"""
GROWTH_LIMIT_SECONDS = 30
STEEP = 20  # times as long, for ten times the size
NOTICEABLE_SECONDS = 0.3


def growth_times(root: Path, files: dict[str, str]) -> Iterator[float]:
    """The processor time of each of GROWTH_COMMANDS, without Python's start."""
    for name, text in {"big.md": "quokka\n", "t.md": TARGET, "other.md": "x", **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, "utf-8")
    start = [sys.executable, "-c", TIMED, str(Path(wikimap.__file__).parent), "--root", str(root)]
    for line in GROWTH_COMMANDS.split("\n"):
        try:
            done = subprocess.run(
                [*start, *line.split()], cwd=root, capture_output=True, timeout=GROWTH_LIMIT_SECONDS
            )
            yield float(done.stderr.split()[-1])
        except subprocess.TimeoutExpired:
            yield GROWTH_LIMIT_SECONDS


def measure_growth(scratch: Path, size: int, axes: Sequence[str]) -> None:
    """Name, for each axis, the slowest command and each that grows faster than its job."""
    for axis in axes:
        small, large = (
            list(growth_times(scratch / f"{axis}-{n}", AXES[axis](n))) for n in (size, 10 * size)
        )
        rows = list(zip(large, small, GROWTH_COMMANDS.split("\n")))
        steep = [row for row in rows if row[0] > max(STEEP * row[1], NOTICEABLE_SECONDS)]
        for after, before, line in steep or [max(rows)]:
            verdict = "STEEP" if steep else "slowest"
            print(f"{axis:18} {verdict:8} {before:5.2f} s {after:6.2f} s  {line}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--root", type=Path, help="the vault")
    parser.add_argument("--growth", type=int, metavar="N", help="compare sizes N and 10 N")
    parser.add_argument("--axis", action="append", choices=AXES, help="of --growth; default: all")
    parser.add_argument("--cold", action="store_true", help="also time a build from nothing")
    parser.add_argument("--queries", type=Path, help="lines of query<TAB>expected-path-substring")
    parser.add_argument("--scale", type=int, metavar="N", help="compare with N altered copies")
    parser.add_argument("--serve", action="store_true", help="time and load `wikimap serve`")
    args = parser.parse_args()
    has_vault = args.growth or (args.root and args.root.is_dir())
    if not has_vault or (args.queries and not args.queries.is_file()):
        parser.error("--root must be a folder, and --queries a file")
    cases = read_cases(args.queries) if args.queries else []
    py_compile.compile(wikimap.__file__)
    with tempfile.TemporaryDirectory() as scratch:
        if args.growth:
            measure_growth(Path(scratch), args.growth, args.axis or list(AXES))
        elif args.serve:
            measure_server(copy_vault(args.root, Path(scratch) / "vault"))
        elif args.scale:
            measure_scale(args.root, Path(scratch), args.scale, cases)
        else:
            root = copy_vault(args.root, Path(scratch) / "vault") if args.cold else args.root
            measure(root, cases, ())


if __name__ == "__main__":
    main()
