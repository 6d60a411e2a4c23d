#!/usr/bin/env python3
"""Counts each hot path's instructions with callgrind, and fails if one is 10% over its budget.

With --write, the counts become the budgets.
"""

import json
import pathlib
import re
import subprocess
import sys
import tempfile

ROOT = pathlib.Path(__file__).resolve().parent.parent
BUDGETS = ROOT / "benches" / "budgets.json"
CALL_COUNT = 50_000
# These do not repeat exactly, so they are shown and not enforced.
REAL_CLOCK_CASES = ("default-clock-granted", "governor-granted")


def build_binary() -> str:
    command = ["cargo", "build", "--release", "-p", "benches", "--bin", "instructions", "--message-format=json"]
    lines = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    return next(path for line in lines if (path := json.loads(line).get("executable")))


def count_total(binary: str, case: str, call_count: int) -> int:
    with tempfile.NamedTemporaryFile() as output:
        options = ["--tool=callgrind", "--toggle-collect=*repeat_call*", f"--callgrind-out-file={output.name}"]
        result = subprocess.run(["valgrind", *options, binary, case, str(call_count)], check=True, capture_output=True, text=True)
    return int(re.findall(r"Collected : (\d+)", result.stderr)[0])


def count_per_call(binary: str, case: str) -> int:
    return round(count_total(binary, case, CALL_COUNT) / CALL_COUNT)


def main() -> int:
    binary = build_binary()
    cases = subprocess.run([binary], check=True, capture_output=True, text=True).stdout.split()
    counts = {case: count_per_call(binary, case) for case in cases}
    if "--write" in sys.argv:
        BUDGETS.write_text(json.dumps(counts, indent=2) + "\n")
    budgets: dict[str, int] = dict.fromkeys(cases, 0) | json.loads(BUDGETS.read_text())
    over_budget = [case for case in cases if counts[case] > 1.1 * budgets[case] and case not in REAL_CLOCK_CASES]
    for case in cases:
        print(f"{case:24}{counts[case]:6} of {budgets[case]}{'  OVER BUDGET' if case in over_budget else ''}")
    return len(over_budget)


sys.exit(main())
