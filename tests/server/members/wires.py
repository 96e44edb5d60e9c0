"""A TCP proxy that stands for a link, which a test can cut in either direction or hold up."""

import contextlib
import socket
import threading

from tests.harness.loopback import hang_up


class Wire:
    """While a direction is cut its bytes are kept back, as a network that drops packets does."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._open = {"requests": threading.Event(), "answers": threading.Event()}
        self._sockets = []
        self.kept_back = 0  # Bytes, since the start.
        self.heal()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self, *directions):
        for direction in directions or self._open:
            self._open[direction].clear()

    def heal(self):
        for direction in self._open.values():
            direction.set()

    def close(self):
        for connection in [self._listener, *self._sockets]:
            hang_up(connection)
        self.heal()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                caller, _ = self._listener.accept()
                try:
                    target = socket.create_connection(self._target)
                except OSError:
                    hang_up(caller)
                    continue
                self._sockets += (caller, target)
                for ends in ((caller, target, "requests"), (target, caller, "answers")):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink, direction):
        is_open = self._open[direction]
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                if not is_open.is_set():
                    self.kept_back += len(data)
                is_open.wait()
                sink.sendall(data)
        is_open.wait()
        hang_up(sink)
