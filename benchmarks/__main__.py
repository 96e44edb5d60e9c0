"""Run the named benchmarks, or all that need no GPU, and print what they measure.

Most have parts that can run alone, which `python -m benchmarks.NAME --help` lists.
"""

import argparse
import importlib

from benchmarks.command import parse, run_parts, show

# Each is a module here, with `PARTS` or else with `run() -> Iterator[Result]`.
BENCHMARKS = (
    "steps",
    "variants",
    "network",
    "torch_modules",
    "converted",
    "in_process",
    "widths",
    "expressions",
    "softmax",
    "costs",
    "memory",
    "overload",
    "disk",
    "row_cache",
    "standby",
    "scaling",
    "shards",
    "trainers",
    "locks",
    "unknown_ids",
    "interrupts",
    "deadlines",
    "nearest",
    "quantized",
    "changes",
    "renaming",
    "resharding",
    "importing",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(BENCHMARKS)} or gpu")
    names = parse(parser).names or BENCHMARKS
    if unknown := set(names) - {*BENCHMARKS, "gpu"}:
        parser.error(f"no benchmark is called {', '.join(sorted(unknown))}")
    for name in names:
        print(f"== {name}", flush=True)
        module = importlib.import_module(f"benchmarks.{name}")
        show(run_parts(module.PARTS) if hasattr(module, "PARTS") else module.run())


if __name__ == "__main__":
    main()
