"""NVRTC compiles every kernel for the A100 and the H100. This needs CuPy, but no GPU."""

import itertools
import operator
import os
import re
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import pytest

from embank_kernels import optim
from embank_kernels.dtypes import FLOAT32, FLOATS, INT8, INT32, INT64, UINT16, compute_type
from embank_kernels.errors import Internal, Unavailable
from embank_kernels.optim.optimizer import trace
from embank_kernels.program.graph import Kind
from tests.harness.needs import need

# Each built-in optimizer, with the options that give it the most to do.
OPTIMIZERS = [
    optim.Rprop(backtrack=True),
    optim.SGD(momentum=0.9, dampening=0.1, grad_clip=optim.ClipByValue(1.0)),
    optim.Adagrad(lr_decay=0.1),
    optim.Adam(amsgrad=True),
    optim.RMSprop(momentum=0.9, centered=True),
    optim.RowwiseAdagrad(maximize=True),
    optim.Ftrl(),
    optim.SoftRprop(),
    optim.SoftRprop(rowwise=True),
]


@pytest.fixture(autouse=True)
def nvrtc():
    try:
        from embank_kernels.cuda.compile import check_compiler

        check_compiler(90)
    except (ImportError, Unavailable) as error:
        need(f"CuPy and NVRTC ({error})")


def assert_all_compile(sources):
    from embank_kernels.cuda.compile import machine_code

    jobs = list(itertools.product(sources, (80, 90)))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        codes = list(threads.map(lambda job: machine_code(*job), jobs))
    for (source, _), code in zip(jobs, codes, strict=True):
        for name in re.findall(r"__global__ void (\w+)", source):
            assert f".text.{name}\0".encode() in code


def test_every_fixed_kernel_compiles():
    from embank_kernels.cuda import ids, pieces, reading, rows, scoring, softmax, update

    sources = {ids.survey_source(), pieces.pieces_source()}
    sources.update(rows.copy_source(word, 16 // word.itemsize) for word in (UINT16, INT32, INT64))
    sources.update(
        rows.cast_source(*pair, 4) for pair in itertools.permutations(FLOATS.values(), 2)
    )
    for dtype in FLOATS.values():
        real, vector = compute_type(dtype), 16 // dtype.itemsize
        sources |= {rows.pool_source(dtype, real, vector), rows.pool_source(dtype, dtype, 1)}
        sources |= {rows.dot_source(dtype, vector), softmax.softmax_source(dtype)}
        sources |= {reading.read_source(dtype, vector), reading.read_source(dtype, 1)}
        sources.add(update.sums_source(real, 16 // real.itemsize))
        sources |= {scoring.scoring_source(dtype, vector, metric) for metric in ("cosine", "l2")}
    sources.add(scoring.scoring_source(FLOAT32, 1, "dot"))
    for vector in (1, 4, 8):  # Each reads a row's scale and offset in its own way.
        sources |= {rows.pool_source(INT8, FLOAT32, vector), reading.read_source(INT8, vector)}
    sources |= {rows.copy_source(INT8, 8), rows.dot_source(INT8, 8)}
    sources.add(scoring.scoring_source(INT8, 8, "cosine"))
    assert_all_compile(sources)
    files = [f for f in resources.files("embank_kernels.cuda").iterdir() if f.name.endswith(".cu")]
    others = {file.name for file in files if not any(file.read_text() in s for s in sources)}
    assert others == {"update.cu", "dense.cu"}


def layouts(optimizer):
    """The program and its operands' types, for each type of table, with and without a master."""
    rule = trace(optimizer)
    for dtype in FLOATS.values():
        real = compute_type(dtype)
        slots = [INT64 if slot.kind is Kind.COUNTER else real for slot in rule.slots]
        yield rule.program, (dtype, real, *slots)
        if dtype != real:
            yield rule.program.with_served_copy(), (FLOAT32, real, *slots, dtype)


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=lambda optimizer: type(optimizer).__name__)
def test_every_update_compiles(optimizer):
    from embank_kernels.cuda.update import update_source

    assert_all_compile(
        update_source(program, dtypes, 16 // dtypes[1].itemsize, wide=number % 2 == 1)
        for number, (program, dtypes) in enumerate(layouts(optimizer))
    )


def test_no_optimizer_is_left_out():
    exported = {getattr(optim, name) for name in optim.__all__} - {optim.Optimizer}
    built_in = {kind for kind in exported if issubclass(kind, optim.Optimizer)}
    assert built_in == {type(optimizer) for optimizer in OPTIMIZERS}


def test_dense_programs_compile():
    from embank_kernels.cuda.dense import dense_source

    cases = [*layouts(optim.Rprop()), next(layouts(optim.RowwiseAdagrad()))]
    assert_all_compile(dense_source(program, dtypes, 2) for program, dtypes in cases)


def test_a_gpu_that_nvrtc_does_not_know_is_refused():
    from embank_kernels.cuda.compile import check_compiler

    with pytest.raises(Unavailable, match=r"the GPU is sm_20, but NVRTC .* only for .*sm_80"):
        check_compiler(20)


def test_a_failed_compilation_shows_the_log():
    from embank_kernels.cuda.compile import machine_code

    with pytest.raises(Internal, match="undeclared_name"):
        machine_code("__global__ void broken() { undeclared_name(); }", 90)


def test_the_installed_cupy_has_every_name_that_the_launch_code_uses():
    """The emulation cannot tell, since its CuPy is a stand-in."""
    import cupy

    modules = {"cupy": cupy, "driver": cupy.cuda.driver, "runtime": cupy.cuda.runtime}
    files = [f for f in resources.files("embank_kernels.cuda").iterdir() if f.name.endswith(".py")]
    source = "".join(file.read_text() for file in files)
    used = re.findall(r"(?<![\w.])(cupy|driver|runtime)\.([\w.]*\w)", source)
    assert ("driver", "launchKernel") in used
    for module, name in used:
        assert operator.attrgetter(name)(modules[module]) is not None
