"""The demo's trainer processes."""

import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterator, Sequence
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait

import embank
from embank.cli.demo.docstrings import Examples
from embank.cli.demo.model import TRAINERS, UPDATES, Model, connect

_CHECK_SECONDS = 0.2


def train(cluster: embank.LocalCluster, examples: Examples) -> Generator[float, None, None]:
    """Give each trainer a share, and yield each update's mean loss. Closing this ends them."""
    with contextlib.ExitStack() as stack:
        pipes = [_start(stack, cluster.addresses, rank) for rank in range(TRAINERS)]
        for rank, pipe in enumerate(pipes):
            # A trainer that has already ended is reported by `_losses`.
            with contextlib.suppress(ConnectionError):
                pipe.send(examples[rank::TRAINERS])
        for _ in range(UPDATES):
            yield sum(_losses(cluster, pipes)) / len(examples)


def _start(stack: contextlib.ExitStack, addresses: Sequence[str], rank: int) -> Connection:
    context = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork.
    ours, theirs = context.Pipe()
    process = context.Process(target=_trainer, args=(addresses, rank, theirs), daemon=True)
    stack.enter_context(ours)
    with theirs, _ctrl_c_held():
        process.start()
        stack.callback(process.join)
        stack.callback(process.terminate)
    return ours


@contextlib.contextmanager
def _ctrl_c_held() -> Iterator[None]:
    """Put Ctrl-C off until the block ends. A process started in the block never gets it."""
    resource_tracker.ensure_running()  # Started later, it would unblock the signal.
    pressed: list[object] = []
    handler = signal.signal(signal.SIGINT, lambda *call: pressed.append(call))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGINT, handler)
    if pressed:
        raise KeyboardInterrupt


def _losses(cluster: embank.LocalCluster, pipes: list[Connection]) -> list[float]:
    """The next loss of each trainer. Watches them all, since one that ends stalls the others."""
    losses: dict[Connection, float] = {}
    while waiting := [pipe for pipe in pipes if pipe not in losses]:
        cluster.check()
        ready = wait(waiting, _CHECK_SECONDS)
        for pipe in (pipe for pipe in waiting if pipe in ready):
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                raise embank.Unavailable(f"trainer {pipes.index(pipe)} ended early") from None
            if isinstance(message, embank.Error):
                raise message
            losses[pipe] = message
    return [losses[pipe] for pipe in pipes]


def _trainer(addresses: Sequence[str], rank: int, pipe: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    examples = pipe.recv()
    try:
        with connect(addresses, rank) as client:
            model = Model(client)
            for _ in range(UPDATES):
                pipe.send(model.step(examples))
    except embank.Error as error:
        pipe.send(error)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
