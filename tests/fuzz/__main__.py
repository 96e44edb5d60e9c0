"""`python -m tests.fuzz`: run the fuzzers one after another, and say what each tried and found."""

import argparse
import importlib.util
import json
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.fuzz.campaign import REPOSITORY, TARGETS


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(TARGETS)}")
    parser.add_argument("--seconds", type=float, default=300, help="for each (default: 300)")
    parser.add_argument("--tapes", type=int, help="run this many seeded tapes, without atheris")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(2**31 - 1) + 1)
    parser.add_argument("--replay", type=Path, metavar="TAPE", help="run only this saved tape")
    parser.add_argument("--findings", type=Path, default=REPOSITORY / "build" / "fuzz")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TARGETS):
        parser.error(f"there is no fuzzer {min(unknown)!r}; there are {', '.join(TARGETS)}")
    if options.replay and len(options.names) != 1:
        parser.error("--replay needs the name of one fuzzer")
    if not (options.replay or options.tapes is not None or importlib.util.find_spec("atheris")):
        parser.error("atheris is not installed; --tapes runs the fuzzers without it")
    options.findings = options.findings.absolute()
    options.replay = options.replay and options.replay.absolute()

    print(f"seed {options.seed}", flush=True)
    reports = {name: run(name, options) for name in options.names or TARGETS}
    print(f"\n{'fuzzer':<12}{'seconds':>8}{'inputs':>12}{'faults':>8}  outcomes")
    for name, report in reports.items():
        outcomes = ", ".join(f"{kind} {count:,}" for kind, count in report["outcomes"].items())
        inputs = sum(report["outcomes"].values())
        print(f"{name:<12}{report['seconds']:>8.0f}{inputs:>12,}{report['faults']:>8}  {outcomes}")
    sys.exit(any(report["faults"] for report in reports.values()))


def run(name, options):
    """In a process of its own, which a finding may crash."""
    print(f"== {name}", flush=True)
    with tempfile.TemporaryDirectory(prefix="embank-fuzz-") as scratch:
        settings = json.dumps({**vars(options), "name": name, "scratch": scratch}, default=str)
        command = [sys.executable, "-m", "tests.fuzz.campaign", settings]
        status = subprocess.run(command, cwd=REPOSITORY).returncode
        report = Path(scratch, "report")
        if report.exists():
            return json.loads(report.read_text())
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        print(f"FAULT: the fuzzer's process ended with {how}")
        if (tape := Path(scratch, "tape")).exists():
            options.findings.mkdir(parents=True, exist_ok=True)
            saved = options.findings / f"{name}-crash"
            saved.write_bytes(tape.read_bytes())
            print(f"Its last tape is in {saved}", flush=True)
        return {"seconds": 0, "outcomes": {}, "faults": 1}


if __name__ == "__main__":
    main()
