"""Rules and hyperparameters to and from protobuf. Decoding validates."""

from collections.abc import Iterable, Mapping, Sequence

from embank_kernels.errors import InvalidArgument
from embank_kernels.optim.clip import Clip, ClipByGlobalNorm, ClipByNorm, ClipByValue
from embank_kernels.optim.rule import Hyperparameter, Rule, Slot
from embank_kernels.program.graph import FIRST_SLOT, REDUCTIONS, WEIGHT, Kind, Node, Op, Program
from embank_protos import limits
from embank_protos.v1 import rule_pb2 as pb

_OPS = {pb.Op.Value(f"OP_{op.name}"): op for op in Op}
_KINDS = {pb.SlotKind.Value(f"SLOT_KIND_{kind.name}"): kind for kind in Kind}
_CLIPS: dict[pb.ClipKind, type[Clip]] = {
    pb.CLIP_KIND_VALUE: ClipByValue,
    pb.CLIP_KIND_NORM: ClipByNorm,
    pb.CLIP_KIND_GLOBAL_NORM: ClipByGlobalNorm,
}


def encode_rule(rule: Rule) -> pb.Rule:
    stores = dict(rule.program.stores)
    message = pb.Rule(
        name=rule.name,
        nodes=_encode_nodes(rule.program),
        weight_node=stores[WEIGHT],
        slots=[
            pb.Slot(
                name=name, kind=f"SLOT_KIND_{kind.name}", first_value=first, node=stores[number]
            )
            for number, (name, kind, first) in enumerate(rule.slots, FIRST_SLOT)
        ],
        hyperparameters=encode_hyperparameters(rule.hyperparameters),
        settings=rule.settings,
        checks=_encode_nodes(rule.checks),
        requirements=[
            pb.Requirement(text=rule.requirements[number], node=node)
            for number, node in rule.checks.stores
        ],
    )
    for code, kind in _CLIPS.items():
        if isinstance(rule.clip, kind):
            message.clip, message.clip_limit = code, rule.clip.limit
    _check_limits(message)
    return message


def decode_rule(message: pb.Rule) -> Rule:
    _check_limits(message)
    for slot in message.slots:
        if slot.kind not in _KINDS:
            raise InvalidArgument(f"slot {slot.name!r} has the unknown kind {slot.kind}")
    if message.clip and message.clip not in _CLIPS:
        raise InvalidArgument(f"the rule has the unknown clip {message.clip}")
    slots = tuple(Slot(slot.name, _KINDS[slot.kind], slot.first_value) for slot in message.slots)
    scalars = sum(len(item.values) for item in message.hyperparameters)
    checks = _decode_nodes(message.checks)
    if any(node.op in {Op.OPERAND, Op.STORED, *REDUCTIONS} for node in checks):
        raise InvalidArgument("the rule's checks may use only scalars and constants")
    return Rule(
        name=message.name,
        program=Program(
            (Kind.ELEMENT, Kind.ELEMENT, *(slot.kind for slot in slots)),
            scalars,
            _decode_nodes(message.nodes),
            (
                (WEIGHT, message.weight_node),
                *enumerate((slot.node for slot in message.slots), FIRST_SLOT),
            ),
        ),
        slots=slots,
        hyperparameters=decode_hyperparameters(message.hyperparameters),
        settings=dict(message.settings),
        requirements=tuple(requirement.text for requirement in message.requirements),
        checks=Program(
            (Kind.ROW,) * len(message.requirements),
            scalars,
            checks,
            tuple(enumerate(requirement.node for requirement in message.requirements)),
        ),
        clip=_CLIPS[message.clip](message.clip_limit) if message.clip else None,
    )


def encode_hyperparameters(values: Mapping[str, Hyperparameter]) -> list[pb.Hyperparameter]:
    return [
        pb.Hyperparameter(name=name, values=value, is_tuple=True)
        if isinstance(value, tuple)
        else pb.Hyperparameter(name=name, values=[value])
        for name, value in values.items()
    ]


def decode_hyperparameters(messages: Iterable[pb.Hyperparameter]) -> dict[str, Hyperparameter]:
    values: dict[str, Hyperparameter] = {}
    for item in messages:
        if item.name in values:
            raise InvalidArgument(f"hyperparameter {item.name!r} is given twice")
        if not item.is_tuple and len(item.values) != 1:
            raise InvalidArgument(
                f"hyperparameter {item.name!r} has {len(item.values)} values, but is not a tuple"
            )
        values[item.name] = tuple(item.values) if item.is_tuple else item.values[0]
    return values


def _encode_nodes(program: Program) -> list[pb.Node]:
    return [
        pb.Node(op=f"OP_{op.name}", args=args, value=value) for op, args, value in program.nodes
    ]


def _decode_nodes(nodes: Sequence[pb.Node]) -> tuple[Node, ...]:
    for number, node in enumerate(nodes):
        if node.op not in _OPS:
            raise InvalidArgument(f"node {number} has the unknown operation {node.op}")
    return tuple(Node(_OPS[node.op], tuple(node.args), node.value) for node in nodes)


def _check_limits(message: pb.Rule) -> None:
    scalars = sum(len(item.values) for item in message.hyperparameters)
    for what, count, limit in (
        ("nodes", max(len(message.nodes), len(message.checks)), limits.MAX_NODES),
        ("slots", len(message.slots), limits.MAX_SLOTS),
        ("hyperparameters", scalars, limits.MAX_HYPERPARAMETERS),
        ("requirements", len(message.requirements), limits.MAX_HYPERPARAMETERS),
        ("bytes", message.ByteSize(), limits.MAX_RULE_BYTES),
    ):
        if count > limit:
            raise InvalidArgument(f"the rule has {count} {what}, but the limit is {limit}")
