"""Servers on loopback that stand between a member and its arbiter, or in the arbiter's place."""

import contextlib
import select
import socket
import socketserver
import threading


@contextlib.contextmanager
def serving(handle, host="127.0.0.1"):
    """Calls `handle(socket)` for each connection. Gives the server, with `port` and `accepted`."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        daemon_threads, block_on_close, accepted = True, False, 0

        def finish_request(self, connection, _):
            self.accepted += 1
            with contextlib.suppress(OSError):
                handle(connection)

    with Server((host, 0), None) as server:
        server.port = server.server_address[1]
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def silent(connection):
    while connection.recv(1 << 16):
        pass


def answering(data):
    def handle(connection):
        connection.recv(1 << 16)
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        silent(connection)

    return handle


def relaying(port, passes=lambda answer: True):
    """To this port on loopback. It hangs up in place of an answer that `passes` refuses."""

    def handle(member):
        with socket.create_connection(("127.0.0.1", port)) as arbiter:
            while True:
                source = select.select([member, arbiter], [], [])[0][0]
                data = source.recv(1 << 16)
                if not data or (source is arbiter and not passes(data)):
                    return
                (member if source is arbiter else arbiter).sendall(data)

    return handle
