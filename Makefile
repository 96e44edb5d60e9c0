# Each target creates .venv and installs what it needs.
PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard protos/embank_protos/v1/*.proto)

# The tests that inject faults or run other programs, the longest first.
SLOW_TESTS := tests/robustness tests/kernels/cuda tests/client/resharding \
	$(addprefix tests/server/,members disk arbiters) \
	$(addprefix tests/,examples deploy release fuzz test_tutorial.py) \
	$(addprefix tests/client/,torch/conversion rpc files cli jax)
# Test files run side by side, in so many processes. 0 runs them in pytest's own.
WORKERS ?= 3
PYTEST_FLAGS := -n $(WORKERS) --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-slow bytecode lint protos bench clean

demo: .venv/embank.done
	$(BIN)/embank demo

test: .venv/test.done bytecode
	$(BIN)/pytest $(PYTEST_FLAGS) $(addprefix --ignore=,$(SLOW_TESTS)) $(ARGS)

test-slow: .venv/test.done bytecode
	$(BIN)/pytest $(PYTEST_FLAGS) $(SLOW_TESTS) $(ARGS)

# As pip does in a regular install. Under $PYTHONDONTWRITEBYTECODE, every shard would compile anew.
bytecode:
	$(PYTHON) -m compileall -q client kernels protos server

# The tests that depend most on libraries, with the oldest versions allowed.
.PHONY: test-oldest
test-oldest: .venv-oldest/done bytecode
	.venv-oldest/bin/pytest $(PYTEST_FLAGS) tests/kernels tests/protos tests/server \
		$(addprefix tests/client/,cli files lookups rpc) --ignore=tests/kernels/cuda --ignore=tests/server/disk $(ARGS)

# The PyTorch tests with another version, such as TORCH=2.4.0, the oldest allowed.
.PHONY: test-torch
test-torch: .venv-torch-$(TORCH)/done
	.venv-torch-$(TORCH)/bin/pytest tests/client/torch $(ARGS)

lint: .venv/lint.done
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint

# Compares the .proto files with the recorded schema of each release.
.PHONY: breaking
breaking: .venv/lint.done
	for schema in tests/release/*/schema.binpb; do $(BIN)/buf breaking --against $$schema || exit; done

# The long forms of the two robustness tests. SOAK_SEED=n picks other faults.
SOAK_FAULTS ?= 2000
.PHONY: soak soak-kills
soak: .venv/test.done bytecode
	SOAK_FAULTS=$(SOAK_FAULTS) $(BIN)/pytest -s tests/robustness $(ARGS)

soak-kills: .venv/test.done bytecode
	SOAK_KILLS=200 $(BIN)/pytest -s tests/server/disk/test_robustness.py $(ARGS)

# Builds the container image and trains on it. It needs root, buildah and debootstrap.
.PHONY: test-image
test-image: .venv/test.done
	$(BIN)/python -m tests.deploy.check_image $(ARGS)

# Runs each fuzzer for FUZZ_SECONDS. FUZZ="logs snapshots" picks some.
FUZZ_SECONDS ?= 300
.PHONY: fuzz
fuzz: .venv/test.done
	$(BIN)/python -m tests.fuzz --seconds $(FUZZ_SECONDS) $(FUZZ) $(ARGS)

protos: .venv-protos/done
	.venv-protos/bin/python -m grpc_tools.protoc -Iprotos --python_out=protos --pyi_out=protos $(PROTOS)

bench: .venv/bench.done bytecode
	$(BIN)/python -m benchmarks $(ARGS)

# These two install nothing, since GPU machines bring their own PyTorch and CuPy. See docs/gpu.md.
CHECKOUT := PYTHONPATH=$(CURDIR)/client:$(CURDIR)/server:$(CURDIR)/protos:$(CURDIR)/kernels$${PYTHONPATH:+:$$PYTHONPATH}
GPU_TESTS ?= tests/kernels tests/client tests/server
.PHONY: test-gpu bench-gpu

test-gpu:
	$(CHECKOUT) $(PYTHON) -m pytest --device cuda -p tests.kernels.cuda.on_device $(GPU_TESTS) $(ARGS)

bench-gpu:
	$(CHECKOUT) $(PYTHON) -m benchmarks.gpu $(ARGS)

include docs/docs.mk

clean:
	rm -rf .venv .venv-* .programs build dist

.venv/embank.done: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/test.done: .venv/embank.done requirements/test.txt requirements/torchrec.txt
	$(BIN)/pip install --quiet -r requirements/test.txt
	$(BIN)/pip install --quiet --no-deps -r requirements/torchrec.txt
	touch $@

.venv/lint.done: .venv/test.done requirements/lint.txt
	$(BIN)/pip install --quiet -r requirements/lint.txt
	touch $@

.venv/bench.done: .venv/test.done
	$(BIN)/pip install --quiet faiss-cpu
	touch $@

.venv-oldest/done: pyproject.toml requirements/oldest.txt requirements/test.txt
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --editable . -r requirements/oldest.txt -r requirements/test.txt
	touch $@

.venv-torch-%/done: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --editable . torch==$* pytest pytest-timeout scipy
	touch $@

.venv-protos/done: requirements/protos.txt
	$(PYTHON) -m venv .venv-protos
	.venv-protos/bin/pip install --quiet -r requirements/protos.txt
	touch $@
