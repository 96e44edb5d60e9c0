"""Paths, addresses, sizes, counts, booleans and type names, as people write them.

The client, the commands and the server all read them here, whether from an argument, a flag or a
variable. An ordinary spelling gives what the plain one gives. One that can be read in two ways is
refused, with both readings. `name` is how the error names the value, such as `--data-dir`.
"""

import codecs
import ipaddress
import logging
import os
import re
from collections.abc import Collection, Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from embank_kernels.errors import InvalidArgument

DEFAULT_PORT = 7070

_BYTE_ORDER_MARK = "\ufeff"
_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,2})?"
_WITH_COMMAS = re.compile(r"[1-9][0-9]{0,2}(?:,[0-9]{3})+")
_SIZE = re.compile(rf"(?P<number>{_NUMBER})\s*(?P<prefix>[kmgtp]i?|)(?P<bytes>b|bytes?|)")
_PERCENTAGE = re.compile(rf"({_NUMBER})\s*%")
_PREFIXES = {"": 1}
_PREFIXES |= {letter: 1000**power for power, letter in enumerate("kmgtp", 1)}
_PREFIXES |= {f"{letter}i": 1024**power for power, letter in enumerate("kmgtp", 1)}
_LARGEST = 2**63 - 1

_SCHEME = re.compile(r"(?:grpc|tcp|http)://|dns:///", re.IGNORECASE)
_TLS_SCHEME = re.compile(r"(?:grpcs|https)://", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?:\[(?P<bracketed>[^\s\]]+)\]|(?P<host>[^\s:/,;\[\]\"']+))(?::(?P<port>[0-9]{1,5}))?"
)
_PRINTED_LIST = re.compile(r"\[(\s*[\"'].*)\]", re.DOTALL)  # As JSON and Python write one.
_LAST_PORT = 65_535

_TRUE = ("true", "yes", "on", "1", "t", "y")
_FALSE = ("false", "no", "off", "0", "f", "n")

_LIBRARY = re.compile(r"^(?:torch|np|numpy|jnp|jax\.numpy|ml_dtypes)\.")
_TYPE_NAMES = {
    "float32": ("fp32", "f32", "single"),
    "float64": ("fp64", "f64", "double"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
}
_logger = logging.getLogger(__name__)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Share(NamedTuple):
    """A part of the device's memory."""

    fraction: float


def trimmed(text: str) -> str:
    """Without the byte order mark and the white space that editors and shells leave around it."""
    return text.strip().removeprefix(_BYTE_ORDER_MARK).strip()


def unquoted(text: str) -> str:
    """As `trimmed`, and without quotes around it, which Docker's files of variables pass on."""
    text = trimmed(text)
    is_quoted = len(text) > 1 and text[0] in "\"'" and text.find(text[0], 1) == len(text) - 1
    return text[1:-1].strip() if is_quoted else text


def decoded(data: bytes) -> str:
    """A small text file's contents. Windows PowerShell writes UTF-16, with a byte order mark."""
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")


def variable(name: str) -> str | None:
    """An environment variable as `unquoted_path` gives it, or `None` if it is unset or blank."""
    return unquoted_path(os.environ.get(name, "")) or None


def unquoted_path(text: str) -> str:
    """As `unquoted`, unless a file has that very name, since data may already be stored there."""
    plain = unquoted(text)
    if plain != text and any(map(os.path.lexists, (text, os.path.expanduser(text)))):
        return text
    return plain


def read_path(name: str, value: object) -> Path:
    """A file or a folder on this machine, with `~` as the home folder."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidArgument(f"{name} is {value!r}, but must name a file or a folder")
    if "://" in text:
        raise InvalidArgument(f"{name} is {text!r}, but must be on this machine's disk")
    expanded = os.path.expanduser(text)
    if expanded == text:  # As in a shell, `~name` is an ordinary name if there is no such user.
        if text.partition("/")[0] == "~":
            raise InvalidArgument(f"{name} is {text!r}, but this user has no home; set $HOME")
        return Path(text)
    if not os.path.lexists(text):
        return Path(expanded)
    # Release 0.1 stored data in a folder that is really named `~`, and that data must still open.
    literal = os.path.abspath(text)
    chosen, other = (expanded, literal) if os.path.lexists(expanded) else (literal, expanded)
    _logger.warning(
        "%s is %r, which is taken as %s and not as %s; give the whole path to choose",
        name,
        text,
        chosen,
        other,
    )
    return Path(chosen)


def read_address(name: str, text: str, default_port: int | None = DEFAULT_PORT) -> Address:
    """`HOST:PORT`, perhaps as a URL. Without a `default_port`, the port must be given."""
    refusal = f"{name} is {text!r}, which is not HOST:PORT, such as 127.0.0.1:{DEFAULT_PORT}"
    plain = unquoted(text)
    if _TLS_SCHEME.match(plain):
        raise InvalidArgument(f"{refusal}; an address does not turn TLS on, the TLS settings do")
    if scheme := _SCHEME.match(plain):
        plain = plain[scheme.end() :]
    plain = plain.removesuffix("/")
    front, _, back = plain.rpartition(":")
    if _is_ipv6(front) and back.isdecimal():
        raise InvalidArgument(f"{refusal}; an IPv6 host needs brackets, as in [{front}]:{back}")
    match = _ADDRESS.fullmatch(f"[{plain}]" if _is_ipv6(plain) else plain)
    if not match or plain.isdecimal():  # A bare number is a port, or else a host to the resolver.
        raise InvalidArgument(refusal)
    port = int(match["port"]) if match["port"] else default_port
    if port is None or port > _LAST_PORT:
        raise InvalidArgument(refusal)
    return Address(match["bracketed"] or match["host"], port)


def read_addresses(name: str, given: object) -> list[Address]:
    """Addresses to connect to: strings of them, split by commas, semicolons or white space."""
    if not isinstance(given, Iterable) or isinstance(given, bytes):
        raise InvalidArgument(f"{name} is {given!r}, but must be a list or a string")
    addresses = []
    for item in [given] if isinstance(given, str) else given:
        text = unquoted(str(item))
        if printed := _PRINTED_LIST.fullmatch(text):
            text = printed[1]
        for word in re.findall(r"[^\s,;]+", text):
            address = read_address("an address", word)
            if not address.port:
                raise InvalidArgument(f"an address is {word!r}, but its port must be 1 or more")
            addresses.append(address)
    return addresses


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def read_size(name: str, text: str) -> int:
    """A number of bytes. `G` and `GB` are powers of ten, and `Gi` and `GiB` powers of two."""
    if match := _SIZE.fullmatch(_numeral(text)):
        size = Decimal(match["number"]) * _PREFIXES[match["prefix"]]
        if 1 <= size <= _LARGEST and (match["prefix"] or not size % 1):
            return int(size)
    raise InvalidArgument(f"{name} is {text!r}, which is not a size, such as 512MiB or 8GiB")


def read_size_or_share(name: str, text: str) -> int | Share:
    """A size, or a percentage. A bare number that could be either is refused."""
    plain = _numeral(text)
    if match := _PERCENTAGE.fullmatch(plain):
        if not 0 < float(match[1]) <= 100:
            raise InvalidArgument(f"{name} is {text!r}, but must be above 0% and at most 100%")
        return Share(float(match[1]) / 100)
    if re.fullmatch(_NUMBER, plain) and 0 < (number := float(plain)) <= 100:
        percent = 100 * number if number <= 1 else number
        raise InvalidArgument(
            f"{name} is {text!r}, which is ambiguous without a unit; "
            f"write {percent:g}% for a share of the memory, or a size such as {number:g}GiB"
        )
    return read_size(name, text)


def read_count(name: str, text: str, low: int, high: int = _LARGEST) -> int:
    """A whole number, which may be written as `65_536`, `65,536` or `1e5`."""
    plain = _numeral(text)
    # To many people 1.000 is a thousand.
    if re.fullmatch(f"[+-]?{_NUMBER}", plain) and not re.search(r"\.[0-9]{3}$", plain):
        number = Decimal(plain)
        if low <= number <= high and number == int(number):
            return int(number)
    raise InvalidArgument(f"{name} is {text!r}, but must be a whole number from {low} to {high}")


def _numeral(text: str) -> str:
    """A number's text, in lower case and without commas between thousands.

    They are removed from a bare number only: in `1,500G` the comma may be a decimal one.
    """
    plain = unquoted(text).lower()
    return plain.replace(",", "") if _WITH_COMMAS.fullmatch(plain) else plain


def read_boolean(name: str, text: str) -> bool:
    word = unquoted(text).lower()
    if word not in _TRUE + _FALSE:
        raise InvalidArgument(f"{name} is {text!r}, but must be true or false")
    return word in _TRUE


def read_choice(name: str, text: str, choices: Sequence[str]) -> str:
    """One of some lower-case words, in any case."""
    word = unquoted(text).lower()
    if word not in choices:
        raise InvalidArgument(f"{name} is {text!r}, but must be {' or '.join(choices)}")
    return word


def split_switches(
    arguments: Sequence[str], switches: Collection[str]
) -> tuple[list[str], dict[str, bool]]:
    """Take each `--switch` and `--switch=VALUE` out of a command line, and give its last value.

    The parsers of command lines refuse a value after a switch, but templates write one.
    """
    others: list[str] = []
    values = {}
    for place, argument in enumerate(arguments):
        if argument == "--":
            others += arguments[place:]
            break
        flag, equals, text = argument.partition("=")
        if flag in switches:
            values[flag] = read_boolean(flag, text) if equals else True
        else:
            others.append(argument)
    return others, values


def read_type_name(name: str, value: object, or_int8: bool = False) -> str:
    """The plain name of a float type, given by any name or as a NumPy, PyTorch or JAX type."""
    text = value.__name__ if isinstance(value, type) else unquoted(str(value)).lower()
    word = _LIBRARY.sub("", text)
    names = {**_TYPE_NAMES, "int8": ()} if or_int8 else _TYPE_NAMES
    for plain, others in names.items():
        if word == plain or word in others:
            return plain
    why = "; float is float32 to PyTorch and float64 to NumPy" if word == "float" else ""
    raise InvalidArgument(f"{name} is {value!r}, but must be one of {', '.join(names)}{why}")
