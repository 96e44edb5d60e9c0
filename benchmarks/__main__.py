"""Run the named benchmarks, or all that need no GPU, and print what they measure."""

import argparse
import importlib
import os

from benchmarks.timing import Comparison, Result

# Each is a module here with `run() -> Iterator[Result]`.
BENCHMARKS = ("steps", "in_process", "expressions", "softmax", "costs", "memory", "disk", "scaling")
_VERDICTS = {True: "met", False: "MISSED", None: ""}


def describe(result: Result) -> str:
    if isinstance(result, Comparison):
        parts = [
            f"{result.ours.median:.3f} ms",
            f"{result.peer_name} {result.peer.median:.3f} ms",
            f"{result.ratio:.2f}x ({min(result.ratios):.2f} to {max(result.ratios):.2f})",
            f"floor {result.floor.median:.3f} ms" if result.floor else "",
            f"target {result.target:g}x {_VERDICTS[result.met]}" if result.target else "",
        ]
    else:
        limit = "" if result.limit is None else f"limit {result.limit:g} {_VERDICTS[result.met]}"
        parts = [f"{result.value:.4g} {result.unit}", result.note, limit]
    return f"{result.work}: {', '.join(filter(None, parts))}"


def set_peer_environment() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"  # Every side gets one compute thread.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch gets huge pages, as embank does.


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} or gpu")
    names = parser.parse_args().names or BENCHMARKS
    if unknown := set(names) - {*BENCHMARKS, "gpu"}:
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    set_peer_environment()
    for name in names:
        print(f"== {name}", flush=True)
        for result in importlib.import_module(f"benchmarks.{name}").run():
            print(describe(result), flush=True)


if __name__ == "__main__":
    main()
