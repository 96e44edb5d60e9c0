"""Python drops a Ctrl-C that falls in a finalizer, so compiling runs none on the main thread."""

import gc
import signal
import threading

import pytest
from llvmlite.binding import ffi

from embank_kernels.jit.compile import kernel


def test_compiling_and_loading_run_no_finalizer_on_the_main_thread(tmp_path, monkeypatch):
    def answer(k):
        k.finish(k.integer() + 41)

    def finalize(self):
        threads.append(threading.get_ident())
        original(self)

    threads = []
    original = ffi.ObjectRef.__del__
    kernels = []
    monkeypatch.setenv("EMBANK_CACHE_DIR", str(tmp_path / "cache"))
    gc.collect()
    monkeypatch.setattr(ffi.ObjectRef, "__del__", finalize)
    for _ in ("compiled", "loaded"):
        kernels.append(kernel(answer)())
        assert kernels[-1](1) == 42
        gc.collect()
    assert threads
    assert threading.get_ident() not in threads


def test_an_interrupt_while_a_kernel_is_built_arrives_and_the_kernel_works():
    @kernel
    def interrupted(k):
        if not builds:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        builds.append(k)
        k.finish(k.integer() + 1)

    builds = []
    usual = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            interrupted()
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert interrupted()(1) == 2
