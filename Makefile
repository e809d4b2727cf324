PYTHON ?= python3
VENV ?= .venv
DEMO_VENV ?= .venv-demo

.PHONY: demo test test-fast test-gpu-simulated test-deepspeed test-arm test-windows test-floors lint classes docs gpu-check gpu-bundle figures

# `make demo TEXT=book.txt` trains on that file.
demo: $(DEMO_VENV)/.installed
	$(DEMO_VENV)/bin/python examples/demo.py $(if $(TEXT),"$(TEXT)")

test: $(VENV)/.installed
	$(VENV)/bin/pytest -n 2 --dist worksteal

# Leaves out subprocesses, frameworks, GPU source and most of the conformance matrix.
test-fast: $(VENV)/.installed
	$(VENV)/bin/pytest -n 2 --dist worksteal -m "not (slow or system or huge)"

test-deepspeed: $(VENV)/deepspeed
	PYTHONPATH=$(abspath $(VENV))/deepspeed $(VENV)/bin/pytest tests/distributed/test_deepspeed.py

# DeepSpeed gets a folder of its own, as transformers and Accelerate import it wherever they find it.
$(VENV)/deepspeed: $(VENV)/.installed
	$(VENV)/bin/pip install -q ninja
	$(VENV)/bin/pip install -q --upgrade --no-deps --no-build-isolation --target $@ \
		deepspeed einops hjson py-cpuinfo

# Every rule, format and dtype on the simulated GPUs. Run it when a generator of kernels changes.
test-gpu-simulated: $(VENV)/.installed
	$(VENV)/bin/pytest -n 2 --dist worksteal --whole-matrix -m simulated_gpu
	$(VENV)/bin/python benchmarks/triton_report.py --all
	TRITON_INTERPRET=1 $(VENV)/bin/slimstep conformance --backend triton --device cpu

# Each sets itself up in build/; docs/platforms.md says what it needs. TESTS="..." replaces its
# selection with other arguments for pytest.
test-arm test-windows test-floors: test-%:
	PYTHON="$(PYTHON)" tests/platforms/$*.sh $(TESTS)

lint: $(VENV)/.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy src

# Writes src/optimizers.py and src/optim/presets.py from the rules.
classes: $(VENV)/.installed
	$(VENV)/bin/python tools/generate_classes.py

docs: $(VENV)/.installed
	$(VENV)/bin/sphinx-build -W --keep-going -q -c docs . build/docs

# Runs in the active environment, which has your own builds of torch or CuPy.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py

# Builds build/gpu-bundle/, which runs gpu-check on a machine that has no network.
gpu-bundle: $(VENV)/.installed
	$(VENV)/bin/python tools/gpu_bundle.py

# Every figure of docs/benchmarks.md.
figures: $(VENV)/deepspeed
	PATH="$(abspath $(VENV))/bin:$$PATH" DEEPSPEED=$(abspath $(VENV))/deepspeed benchmarks/all.sh

$(VENV)/.installed: EXTRA = dev
$(DEMO_VENV)/.installed: EXTRA = demo
%/.installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --editable ".[$(EXTRA)]"
	touch $@
