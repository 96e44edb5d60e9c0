"""One fuzzer's run, in the process that `python -m tests.fuzz` starts for it.

A target is a module of `targets/` with a context manager `fuzzer(scratch, outcomes)`. That yields a
function which reads a tape of choices, builds inputs from it, counts how each fared in `outcomes`,
and raises if the product misbehaved. Tapes are mutated by atheris, which keeps those that reach new
code, or are drawn from a seed.

A run goes on after a fault, and reports each place that raised once.
"""

import argparse
import collections
import contextlib
import faulthandler
import hashlib
import importlib
import itertools
import json
import logging
import os
import random
import sys
import time
import traceback
import tracemalloc
import warnings
from pathlib import Path

from tests.fuzz.choices import Choices

REPOSITORY = Path(__file__).parents[2]
TARGETS = (
    *("messages", "answers", "requests", "rules", "http2"),
    *("logs", "snapshots", "manifests", "safetensors", "text_files", "array_files"),
)
# Their shard is another process, whose coverage atheris cannot see.
_UNGUIDED = ("requests",)
# Tracing allocations would slow these severalfold, and their memory is the shard's or LLVM's.
_UNTRACED = ("requests", "rules")
_PACKAGES = ["embank", "embank_server", "embank_protos", "embank_kernels"]
_TAPE_BYTES = 4096
_FIRST_TAPES = 100
_HANG_SECONDS = 120
_MOST_ALLOCATED = 128 << 20  # For one tape, whose inputs take a few KiB.


class Campaign:
    def __init__(self, options, untraced_seconds=0):
        """Allocations are traced once `untraced_seconds` have passed."""
        self._options = options
        self._untraced_seconds = untraced_seconds
        self._scratch = Path(options.scratch)
        self._outcomes = collections.Counter()
        self._faults = set()
        self._last_tape = os.open(self._scratch / "tape", os.O_WRONLY | os.O_CREAT)
        self._target = contextlib.ExitStack()
        module = importlib.import_module(f"tests.fuzz.targets.{options.name}")
        (work := self._scratch / "work").mkdir()
        self._try = self._target.enter_context(module.fuzzer(work, self._outcomes))
        self._started = time.monotonic()

    @property
    def seconds(self):
        return time.monotonic() - self._started

    def run(self, tape):
        """Returns the part of the tape that was read."""
        os.pwrite(self._last_tape, tape, 0)
        os.ftruncate(self._last_tape, len(tape))
        choices = Choices(tape)
        # It is never stopped: in Python 3.11 that can crash any thread which allocates meanwhile.
        if self.seconds >= self._untraced_seconds and self._options.name not in _UNTRACED:
            tracemalloc.start()
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        try:
            self._try(choices)
            allocated = tracemalloc.get_traced_memory()[1] - before
            assert allocated < _MOST_ALLOCATED, f"a small input took {allocated:,} bytes"
        except Exception as fault:
            self._report(fault, tape)
        return tape[: choices.used]

    def finish(self):
        """Ends the process, since libFuzzer never returns."""
        seconds = self.seconds
        try:
            self._target.close()
        except Exception as fault:
            self._report(fault, b"")
        outcomes = dict(self._outcomes.most_common())
        report = {"seconds": seconds, "outcomes": outcomes, "faults": len(self._faults)}
        (self._scratch / "report").write_text(json.dumps(report))
        sys.stdout.flush()
        if "atheris" in sys.modules:  # It would report `SystemExit` as a crash.
            os._exit(0)
        sys.exit(0)

    def _report(self, fault, tape):
        frames = traceback.extract_tb(fault.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).is_relative_to(REPOSITORY)]
        place = type(fault), own[-1].filename, own[-1].lineno, getattr(fault, "kind", None)
        if place in self._faults:
            return
        self._faults.add(place)
        name = f"{self._options.name}-{hashlib.sha256(tape).hexdigest()[:12]}"
        saved = Path(self._options.findings, name)
        saved.parent.mkdir(parents=True, exist_ok=True)
        saved.write_bytes(tape)
        print(f"FAULT: with the tape {saved}")
        print("".join(traceback.format_exception(fault)), flush=True)


def _seeded_tapes(seed):
    generator = random.Random(seed)
    while True:
        yield generator.randbytes(_TAPE_BYTES)


def _run_guided(options):
    import atheris

    # The compiler's plumbing runs so often that counting it would take most of the time.
    with atheris.instrument_imports(include=_PACKAGES, exclude=["embank_kernels.jit"]):
        # Tracing is very slow in instrumented code, so it waits until the corpus has grown.
        campaign = Campaign(options, untraced_seconds=options.seconds * 2 / 3)
    (corpus := Path(options.scratch, "corpus")).mkdir()
    # Cut to what was read, or most mutations would fall on bytes that decide nothing.
    for number, tape in enumerate(itertools.islice(_seeded_tapes(options.seed), _FIRST_TAPES)):
        if campaign.seconds < options.seconds / 4:
            (corpus / str(number)).write_bytes(campaign.run(tape))

    def run(tape):
        campaign.run(tape)
        if campaign.seconds >= options.seconds:
            campaign.finish()

    flags = [f"-seed={options.seed}", f"-max_len={_TAPE_BYTES}", "-len_control=0", "-verbosity=0"]
    # `Campaign` watches for these itself, so that a seeded run has the same checks.
    flags += [f"-timeout={2 * _HANG_SECONDS}", "-rss_limit_mb=0", f"-artifact_prefix={corpus}-"]
    flags += [f"-handle_{signal}=0" for signal in ("segv", "bus", "abrt", "ill", "fpe")]
    atheris.Setup([sys.argv[0], *flags, str(corpus)], run)
    atheris.Fuzz()


def main():
    options = argparse.Namespace(**json.loads(sys.argv[1]))
    faulthandler.enable()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if options.replay:
        campaign = Campaign(options)
        campaign.run(Path(options.replay).read_bytes())
    elif options.tapes is not None:
        campaign = Campaign(options)
        for tape in itertools.islice(_seeded_tapes(options.seed), options.tapes):
            campaign.run(tape)
    else:
        # Thousands of kernels that nobody needs again must not stay in the user's cache.
        os.environ["EMBANK_CACHE_DIR"] = str(Path(options.scratch, "cache"))
        if options.name not in _UNGUIDED:
            _run_guided(options)
        campaign = Campaign(options)
        tapes = _seeded_tapes(options.seed)
        while campaign.seconds < options.seconds:
            campaign.run(next(tapes))
    campaign.finish()


if __name__ == "__main__":
    main()
