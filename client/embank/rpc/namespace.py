"""The part of a cluster's names that one client sees.

Shards know nothing of namespaces: to them the table `t` of namespace `run` is `run/t`. The client
adds the prefix where a name leaves for a shard, and takes it off where one comes back. Lookups and
pushes carry ids of tables, so they need neither.

Invariant: above `rpc/` every name is short, except in the requests that create or rename a table.
Seeds, checkpoints and messages are therefore the same in every namespace.
"""

import re
from dataclasses import dataclass

from embank_kernels.errors import InvalidArgument
from embank_kernels.spellings import unquoted, variable
from embank_protos.limits import MAX_NAME
from embank_protos.spec import NAME
from embank_protos.v1 import shard_pb2, table_pb2

_LONGEST = MAX_NAME - len("/t")


@dataclass(frozen=True)
class Namespace:
    name: str = ""  # Empty for the whole cluster.

    @property
    def where(self) -> str:
        """A phrase such as ` in namespace "run"` for messages. Empty without a namespace."""
        return f' in namespace "{self.name}"' if self.name else ""

    def full_name(self, short: str) -> str:
        """The name that the shards know."""
        if not self.name:
            return short
        full = f"{self.name}/{short}"
        if len(full) > MAX_NAME:
            raise InvalidArgument(
                f'the name "{short}" has {len(short)} characters, but{self.where} it may have at '
                f"most {MAX_NAME - len(self.name) - 1}; use a shorter name or namespace"
            )
        return full

    def short_name(self, full: str) -> str | None:
        """`None` for a name outside the namespace."""
        if not self.name:
            return full
        short = full.removeprefix(f"{self.name}/")
        return short if short not in (full, "") else None

    def full_spec(self, spec: table_pb2.TableSpec) -> table_pb2.TableSpec:
        """A copy under the name that the shards know."""
        full = table_pb2.TableSpec()
        full.CopyFrom(spec)
        full.name = self.full_name(spec.name)
        return full

    def narrow(self, shard: shard_pb2.DescribeResponse) -> None:
        """Leave only the namespace's tables in a shard's answer, by their short names."""
        if not self.name:
            return
        for place in reversed(range(len(shard.tables))):
            spec = shard.tables[place].spec
            if short := self.short_name(spec.name):
                spec.name = short
            else:
                del shard.tables[place]

    def shorten_message(self, message: str) -> str:
        """A shard's message, with the short names of the tables that it speaks of."""
        if not self.name:
            return message
        return re.sub(f'((?:table|parameter) "){re.escape(self.name)}/', r"\1", message)


def read_namespace(given: str | None) -> Namespace:
    """`None` takes it from the environment, and an empty string is no namespace."""
    source = "namespace"
    if given is None:
        source = "$EMBANK_NAMESPACE"
        given = variable("EMBANK_NAMESPACE") or ""
    if given == "":
        return Namespace()
    name = unquoted(given).removesuffix("/") if isinstance(given, str) else ""
    if not NAME.fullmatch(name) or len(name) > _LONGEST:
        raise InvalidArgument(
            f"{source} is {repr(given)[: MAX_NAME + 8]}, "
            f"but must be a string of 1 to {_LONGEST} letters, digits and _ . - /"
        )
    return Namespace(name)
