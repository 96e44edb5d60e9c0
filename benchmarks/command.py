"""The command line that the benchmarks share, and how results are printed."""

import argparse
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from benchmarks.timing import PACE, Comparison, Result, Skipped

_VERDICTS = {True: "met", False: "MISSED", None: ""}


class Part(NamedTuple):
    """A piece of a benchmark that can run alone, as `measure(*cases)` with some of its cases."""

    measure: Callable[..., Iterable[Result]]
    cases: Sequence[str] = ()


def run_parts(parts: Mapping[str, Part], words: Sequence[str] = ()) -> Iterator[Result]:
    """Run the parts and the cases that `words` name. Naming none of a kind means all."""
    cases = set(words) - parts.keys()
    for name in [word for word in words if word in parts] or parts:
        part = parts[name]
        if chosen := [case for case in part.cases if case in cases or not cases]:
            yield from part.measure(*chosen)
        elif not cases or name in words:
            yield from part.measure()


def main(parts: Mapping[str, Part], description: str | None) -> None:
    """The command of one benchmark."""
    listing = "; ".join(" ".join([name, *part.cases]) for name, part in parts.items())
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("words", nargs="*", metavar="PART_OR_CASE", help=listing)
    words = parse(parser).words
    named = [parts[word] for word in words if word in parts] or parts.values()
    if unknown := set(words).difference(parts, *(part.cases for part in named)):
        parser.error(f"{', '.join(sorted(unknown))} is not among the parts and cases: {listing}")
    show(run_parts(parts, words))


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the shared options and apply them."""
    parser.add_argument("--turns", type=int, help="timed turns for each side")
    parser.add_argument("--seconds", type=float, help="the length of a turn")
    arguments = parser.parse_args()
    PACE.turns = arguments.turns
    PACE.seconds = arguments.seconds
    return arguments


def show(results: Iterable[Result]) -> None:
    for result in results:
        print(describe(result), flush=True)


def describe(result: Result) -> str:
    if isinstance(result, Skipped):
        return f"{result.work}: SKIPPED, {result.reason}"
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
