"""Memory that is resident though nothing counts it, and giving it back to the system.

The allocator keeps the freed buffers of calls, and a growing array has up to a huge page beyond its
last row. Both make the shard faster. They are given up when the process comes near the bound of the
memory rule, and freed buffers also when the shard has had no large call for a while.

What is left then, such as the kernels and records of thousands of tables, is meant to fit in the
rule's terms for the shard itself. If it does not, the excess is taken from the room for calls.
"""

import threading
import time

from embank_kernels.cpu.memory import trim_ends
from embank_server import process
from embank_server.state.memory import Memory
from embank_server.state.memory_rule import BYTES_A_STREAM, OWN_BYTES

_MARGIN = 64 << 20  # For what comes between two looks.
_IDLE_SECONDS = 2.0
_LOOK_SECONDS = 0.1


class Residue:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._last_busy = time.monotonic()
        self._seen_admissions = 0
        self._is_trimmed = True

    def start(self) -> None:
        """Look several times a second, and before each large allocation, until the process ends."""
        self._memory.calls.before_large = self._keep_within_rule
        threading.Thread(target=self._watch, name="embank-memory", daemon=True).start()

    def _watch(self) -> None:
        while True:
            time.sleep(_LOOK_SECONDS)
            self.look()

    def look(self) -> None:
        self._keep_within_rule()
        self._trim_if_idle()
        calls = self._memory.calls
        if self._memory.rule.gpu_bytes:  # Indexes and held gradients, which lie on the host.
            calls.excess = self._excess()
        elif calls.excess:  # It rises only after a trim, since freed buffers are no excess.
            calls.excess = min(calls.excess, self._excess())

    def _keep_within_rule(self) -> None:
        """Give memory back if the process nears the rule's bound.

        Calls may not have touched their memory yet, so it is added to what is resident.
        """
        memory = self._memory
        calls = memory.calls
        expected = process.resident_bytes() + calls.bytes + memory.reserved + _MARGIN
        if expected > memory.rule.most_resident(calls.streams):
            trim_ends()
            process.trim_freed_buffers()
            calls.excess = self._excess()

    def _trim_if_idle(self) -> None:
        memory = self._memory
        if memory.calls.bytes or memory.calls.admissions != self._seen_admissions:
            self._seen_admissions = memory.calls.admissions
            self._last_busy = time.monotonic()
            self._is_trimmed = False
        elif not self._is_trimmed and time.monotonic() > self._last_busy + _IDLE_SECONDS:
            self._is_trimmed = True
            process.trim_freed_buffers()

    def _excess(self) -> int:
        """The resident bytes that neither the tables, the calls nor the rule's terms explain."""
        memory = self._memory
        allowed = OWN_BYTES + memory.calls.streams * BYTES_A_STREAM
        in_tables = 0 if memory.rule.gpu_bytes else memory.used
        return max(0, process.resident_bytes() - in_tables - memory.calls.bytes - allowed)
