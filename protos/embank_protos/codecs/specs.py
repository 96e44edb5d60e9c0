"""A table's spec to and from protobuf, and how two specs differ."""

from dataclasses import fields
from typing import Literal

from embank_kernels.errors import InvalidArgument
from embank_kernels.init import Constant, Init, Normal, Uniform
from embank_kernels.optim.rule import Rule
from embank_protos.codecs.rules import decode_rule, encode_rule
from embank_protos.spec import StorageKind, TableSpec
from embank_protos.v1 import table_pb2 as pb
from embank_protos.wire.payload import CODES, DTYPES

_STORAGE_CODES: dict[StorageKind, pb.Storage] = {
    "memory": pb.STORAGE_UNSPECIFIED,
    "disk": pb.STORAGE_DISK,
    "host": pb.STORAGE_HOST,
}


def differences(existing: TableSpec, wanted: TableSpec) -> list[str]:
    """Each way in which two specs differ, such as `dim is 64, not 32`."""
    found = [
        f"{field.name} is {getattr(existing, field.name)}, not {getattr(wanted, field.name)}"
        for field in fields(TableSpec)
        if field.name != "rule" and getattr(existing, field.name) != getattr(wanted, field.name)
    ]
    return found + _rule_differences(existing.rule, wanted.rule)


def _rule_differences(existing: Rule | None, wanted: Rule | None) -> list[str]:
    if existing is None or wanted is None or existing.name != wanted.name:
        has, wants = (rule.name if rule else None for rule in (existing, wanted))
        return [f"optimizer is {has}, not {wants}"] if has != wants else []
    old, new = ({**rule.hyperparameters, **rule.settings} for rule in (existing, wanted))
    found = [
        f"the optimizer's {name} is {old.get(name)}, not {new.get(name)}"
        for name in {**old, **new}
        if old.get(name) != new.get(name)
    ]
    if found:
        return found
    # Compared as bytes, because a constant that is NaN does not equal itself.
    graphs = {
        encode_rule(rule).SerializeToString(deterministic=True) for rule in (existing, wanted)
    }
    if len(graphs) > 1:
        return [f"optimizer {existing.name} has another update rule"]
    return []


def encode_spec(spec: TableSpec) -> pb.TableSpec:
    shape = spec.parameter_shape
    message = pb.TableSpec(
        name=spec.name,
        dim=spec.dim,
        rows=spec.rows,
        dtype=CODES[spec.dtype],
        master_weights=spec.master_weights,
        init=_encode_init(spec.init),
        seed=spec.seed,
        rule=encode_rule(spec.rule) if spec.rule else None,
        admit_after=spec.admit_after,
        max_rows=spec.max_rows,
        expire_after=spec.expire_after,
        unknown_zeros=spec.unknown == "zeros",
        parameter=None if shape is None else pb.Parameter(shape=shape),
        storage=_STORAGE_CODES[spec.storage],
    )
    if spec.shards == "auto":
        message.auto_shards = True
    elif spec.shards is not None:
        message.shard_count = spec.shards
    return message


def decode_spec(message: pb.TableSpec) -> TableSpec:
    if message.dtype not in DTYPES:
        raise InvalidArgument(f"dtype is {message.dtype}, but must be a float type or int8")
    return TableSpec(
        name=message.name,
        dim=message.dim,
        rows=message.rows if message.HasField("rows") else None,
        dtype=DTYPES[message.dtype],
        master_weights=message.master_weights,
        init=_decode_init(message.init),
        seed=message.seed,
        rule=decode_rule(message.rule) if message.HasField("rule") else None,
        admit_after=message.admit_after if message.HasField("admit_after") else None,
        max_rows=message.max_rows if message.HasField("max_rows") else None,
        expire_after=message.expire_after if message.HasField("expire_after") else None,
        unknown="zeros" if message.unknown_zeros else "init",
        parameter_shape=tuple(message.parameter.shape) if message.HasField("parameter") else None,
        shards=_decode_shards(message),
        storage=decode_storage(message.storage),
    )


def decode_storage(code: int) -> StorageKind:
    for kind, known in _STORAGE_CODES.items():
        if code == known:
            return kind
    raise InvalidArgument(f"storage is {code}, which this embank does not know")


def _decode_shards(message: pb.TableSpec) -> int | Literal["auto"] | None:
    if message.HasField("shard_count"):
        return message.shard_count
    if message.HasField("auto_shards") and not message.auto_shards:
        raise InvalidArgument("auto_shards is false, but must be true or left out")
    return "auto" if message.auto_shards else None


def _encode_init(init: Init) -> pb.Init:
    if isinstance(init, Normal):
        return pb.Init(normal=pb.Init.Normal(mean=init.mean, std=init.std))
    if isinstance(init, Uniform):
        return pb.Init(uniform=pb.Init.Uniform(low=init.low, high=init.high))
    assert isinstance(init, Constant)
    return pb.Init(constant=init.value)


def _decode_init(message: pb.Init) -> Init:
    if message.HasField("normal"):
        return Normal(message.normal.mean, message.normal.std)
    if message.HasField("uniform"):
        return Uniform(message.uniform.low, message.uniform.high)
    return Constant(message.constant)
