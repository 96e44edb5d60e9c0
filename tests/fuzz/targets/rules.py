"""Rule graphs: decoded, validated, and if they are accepted, compiled and run.

A graph is a built-in optimizer's or a random one, and is then mutated. Its kernel must leave rows
that were not pushed alone and store only finite values. Where all its operations are exactly
rounded, it must also give what the NumPy interpreter gives.
"""

import contextlib
import functools

import numpy as np

import embank
from embank import optim
from embank_kernels.backends import open_device
from embank_kernels.dtypes import FLOATS
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import GRADIENT, Op
from embank_kernels.program.interpret import interpret
from embank_kernels.types import Term
from embank_protos.codecs.rules import decode_rule, encode_rule
from embank_protos.codecs.specs import decode_spec
from embank_protos.v1 import rule_pb2 as pb
from embank_protos.v1 import table_pb2
from embank_protos.wire.payload import CODES
from tests.fuzz.mutations import mutate_message
from tests.fuzz.verdicts import refusal

_ROWS = 6
_PUSHED = np.array([0, 2, 3, 5])
_INEXACT = {Op.EXP, Op.LOG, Op.POWER, Op.ROW_SUM, Op.ROW_MEAN}
_UNARY = ("NEGATE", "ABS", "SIGN", "SQRT", "EXP", "LOG", "STORED", "ROW_SUM", "ROW_MEAN", "ROW_MAX")
_BINARY = ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "POWER", "MINIMUM", "MAXIMUM")


@functools.cache
def _built_in():
    optimizers = (optim.Adagrad(), optim.Adam(), optim.Ftrl(), optim.RMSprop(), optim.Rprop())
    optimizers += (optim.RowwiseAdagrad(), optim.SGD(momentum=0.5))
    return [encode_rule(trace(optimizer)).SerializeToString() for optimizer in optimizers]


def _random_rule(choices):
    """Valid, unless it rounds to a counter's type."""
    rule = pb.Rule(name="random", hyperparameters=[pb.Hyperparameter(name="lr", values=[0.25])])
    numbers = []
    truths = []

    def add(nodes, op, *args, value=0):
        rule.nodes.add(op=f"OP_{op}", args=args, value=value)
        nodes.append(len(rule.nodes) - 1)
        return nodes[-1]

    def number():
        return choices.pick(numbers[-3:] if choices.one_in(2) else numbers)

    for slot in range(choices.below(4)):
        rule.slots.add(name=f"s{slot}", kind=1 + choices.below(3), first_value=choices.below(3))
    add(numbers, "SCALAR")
    for operand in range(2 + len(rule.slots)):
        add(numbers, "OPERAND", value=operand)
    for _ in range(choices.pick((3, 6, 12, 40))):
        match choices.below(10):
            case 0:
                add(numbers, "CONSTANT", value=choices.real() if choices.one_in(2) else 1.5)
            case 1 | 2:
                add(numbers, choices.pick(_UNARY), number())
            case 3:
                add(truths, choices.pick(("LESS", "LESS_EQUAL", "EQUAL")), number(), number())
            case 4 if truths:
                op = choices.pick(("NOT", "AND", "OR"))
                add(truths, op, *(choices.pick(truths) for _ in range(1 + (op != "NOT"))))
            case 5 | 6 if truths:
                add(numbers, "WHERE", truths[-1], number(), number())
            case _:
                add(numbers, choices.pick(_BINARY), number(), number())
    rule.weight_node = numbers[-1]
    for slot in rule.slots:
        slot.node = number()
        if slot.kind != pb.SLOT_KIND_ELEMENT:
            slot.node = add([], "ROW_MAX", slot.node)
    return rule


def _try(choices, device):
    if choices.one_in(2):
        rule = _random_rule(choices)
        mutations = choices.pick((0, 0, 1, 2))
    else:
        rule = pb.Rule.FromString(choices.pick(_built_in()))
        mutations = choices.pick((1, 2, 3))
    for _ in range(mutations):
        mutate_message(choices, rule)
    spec = decode_spec(
        table_pb2.TableSpec(
            name="t",
            dim=choices.pick((1, 3, 8, 21, 64, 260)),
            dtype=CODES[choices.pick(list(FLOATS.values()))],
            master_weights=choices.one_in(2),
            rule=rule,
        )
    )
    again = decode_rule(encode_rule(spec.rule))
    assert repr(again.program) == repr(spec.rule.program)
    assert set(spec.rule.in_use) <= set(spec.rule.hyperparameters)
    return _run(spec, device, np.random.default_rng(choices.below(256)))


def _run(spec, device, random):
    rule = spec.rule
    program = rule.program
    arrays = [random.normal(size=(_ROWS, spec.dim)).astype(spec.exact_type)]
    for slot, column in zip(rule.slots, spec.slots.values(), strict=True):
        arrays.append(np.full((_ROWS, *column.shape), slot.first, column.dtype))
    if spec.master_weights:
        program = program.with_served_copy()
        arrays.append(arrays[0].astype(spec.dtype))
    dtypes = [array.dtype for array in arrays]
    dtypes.insert(GRADIENT, spec.compute_type)
    update = device.compile_update(program, dtypes, spec.dim)

    gradient = random.normal(size=(len(_PUSHED), spec.dim)).astype(spec.compute_type)
    term = Term(_PUSHED, np.arange(len(_PUSHED) + 1), gradient)
    groups = device.group(term.ids, term.offsets)
    scalars = rule.scalars(rule.hyperparameters)
    before = [array.copy() for array in arrays]
    update(arrays, scalars, groups.ids, groups, term)
    for old, new in zip(before, arrays, strict=True):
        assert np.isfinite(new).all(), "the rule stored a value that is not finite"
        assert np.array_equal(*(np.delete(array, _PUSHED, axis=0) for array in (old, new)))
    used = program.needed(node for _, node in program.stores)
    if _INEXACT & {program.nodes[node].op for node in used}:
        return "ran"
    return _compare(program, scalars, gradient, before, arrays)


def _compare(program, scalars, gradient, before, after):
    old = [array[_PUSHED].reshape(len(_PUSHED), -1) for array in before]
    new = [array.copy() for array in old]
    interpret(program, [new[0], gradient, *new[1:]], scalars)
    # NumPy's result is undefined for a counter that is given NaN or a number beyond int64.
    if any(array.dtype == np.int64 and (array == -(2**63)).any() for array in new):
        return "ran"
    finite = np.all([np.isfinite(array).all(axis=1) for array in new], axis=0)
    for got, kept, updated in zip(after, old, new, strict=True):
        expected = np.where(finite[:, None], updated, kept)
        assert np.array_equal(got[_PUSHED].reshape(expected.shape), expected), program
    return "ran and compared"


@contextlib.contextmanager
def fuzzer(scratch, outcomes):
    device = open_device("cpu")

    def run(choices):
        try:
            outcomes[_try(choices, device)] += 1
        except embank.Error as error:
            outcomes[refusal(error)] += 1

    yield run
