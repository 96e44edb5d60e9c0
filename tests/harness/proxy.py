"""A TCP proxy in front of a shard, which loses what a test tells it to."""

import contextlib
import socket
import threading

from tests.harness.loopback import hang_up

_DATA_FRAME = 0


class Proxy:
    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._sockets = []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.refusing = False
        self.dropped_answers = 0
        self._dropping, self._then_refuse = False, False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        hang_up(self._listener)
        self.cut()

    def drop_next_answer(self, then_refuse=False):
        """Break the connection in place of passing on the shard's next message."""
        self._dropping, self._then_refuse = True, then_refuse

    def cut(self):
        """Break every connection now."""
        sockets, self._sockets = self._sockets, []
        for connection in sockets:
            hang_up(connection)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    shard = socket.create_connection(self._target)
                except OSError:
                    hang_up(client)
                    continue
                for connection in (client, shard):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += (client, shard)
                for pump in (self._requests, self._answers):
                    threading.Thread(target=pump, args=(client, shard), daemon=True).start()

    def _requests(self, client, shard):
        with contextlib.suppress(OSError):
            while data := client.recv(1 << 20):
                shard.sendall(data)
        hang_up(shard)

    def _answers(self, client, shard):
        """Frame by frame, since HTTP/2 also sends pings and window updates this way."""
        with contextlib.suppress(OSError), shard.makefile("rb") as frames:
            while len(header := frames.read(9)) == 9:
                body = frames.read(int.from_bytes(header[:3]))
                # An answer to Probe has at most 7 bytes, and every other has a mark.
                if self._dropping and header[3] == _DATA_FRAME and len(body) > 7:
                    self._dropping, self.refusing = False, self._then_refuse
                    self.dropped_answers += 1
                    if self.refusing:
                        self.cut()
                    break
                client.sendall(header + body)
        hang_up(client)
