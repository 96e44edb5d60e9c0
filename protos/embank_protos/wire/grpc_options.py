"""How both ends use gRPC. Since gRPC ignores a misspelt option, tests cover those that matter."""

import re

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import decoded, trimmed
from embank_protos.limits import MAX_MESSAGE_BYTES

SERVICE = "embank.v1.ShardService"
PROTOCOL = 1  # shard.proto says what each number adds.

PING_SECONDS = 10
_PING_MS = 1000 * PING_SECONDS
_WINDOW_BYTES = 2 << 20
_BOTH = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings find a peer whose machine has vanished, which TCP alone would not.
    ("grpc.keepalive_time_ms", _PING_MS),
    ("grpc.keepalive_timeout_ms", 2 * _PING_MS),
    ("grpc.http2.ping_timeout_ms", 2 * _PING_MS),
    ("grpc.http2.max_pings_without_data", 0),
)

CHANNEL_OPTIONS = (
    *_BOTH,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),  # The client retries, and gRPC would keep a copy of each message.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.min_reconnect_backoff_ms", 5_000),  # This one is the time allowed for connecting.
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
)

SERVER_OPTIONS = (
    *_BOTH,
    ("grpc.so_reuseport", 0),  # Otherwise two shards could bind one port and split its calls.
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_MS // 2),
    ("grpc.keepalive_permit_without_calls", 1),
    # Left to itself gRPC widens its window, and so buffers whole requests that wait for memory.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
    ("grpc.http2.max_frame_size", _WINDOW_BYTES),
    # Or each connection, even an idle one, keeps a read buffer of twice its longest burst.
    ("grpc.experimental.tcp_max_read_buffer_size", 512 << 10),
)


def check_token(name: str, token: object) -> str:
    """A token from a file's text or bytes, without what surrounds it. An error never shows it."""
    text = decoded(token) if isinstance(token, bytes) else token
    if not isinstance(text, str) or not re.fullmatch("[!-~]{1,4096}", trimmed(text)):
        raise InvalidArgument(f"{name} must be 1 to 4096 visible ASCII characters, on one line")
    return trimmed(text)
