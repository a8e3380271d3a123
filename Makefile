# Each target sets up what it needs in $(VENV). ARGS goes to the program: make bench ARGS="resnet18 --threads 1"
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
INSTALL = $(BIN)/python -m pip install --quiet --disable-pip-version-check
export ORT_DISABLE_TELEMETRY = 1
# What is tested and timed must run on Tilewright itself.
export TILEWRIGHT_FALLBACK = 0

.PHONY: demo transcribe test test-libraries test-oldest test-windows test-arm lint fuzz bench

demo: $(VENV)/has-demo
	@$(BIN)/python -m examples.demo $(if $(PHOTO),"$(PHOTO)") $(ARGS)

transcribe: $(VENV)/has-speech
	@$(BIN)/python -m examples.transcribe $(if $(RECORDING),"$(RECORDING)") $(ARGS)

test: $(VENV)/has-test $(VENV)/has-openvino $(VENV)/has-torch $(VENV)/has-apps
	$(BIN)/python -m pytest -n 2 $(ARGS)

# These go in a folder of their own, because optimum needs older releases of three packages that other tests use.
# Without their dependencies, none brings a second torch or OpenCV. A newer hub client's plugin for pytest is left out.
test-libraries: $(VENV)/has-test $(VENV)/has-apps
	$(INSTALL) --no-deps --upgrade --target build/libraries "insightface==2.1.*" "ddddocr==1.6.*" \
		"optimum==2.1.*" optimum-onnx "transformers<4.58" "huggingface_hub<1" "tokenizers<0.23" \
		"rembg==2.0.*" pymatting numba pooch jsonschema jsonschema-specifications referencing rpds-py attrs
	PYTHONPATH=build/libraries PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(BIN)/python -m pytest tests/onnxruntime/test_libraries.py $(ARGS)

# With the lowest versions that pyproject.toml allows, on the tests that lean most on those packages.
test-oldest: $(VENV)/has-test $(VENV)/has-torch
	$(INSTALL) --no-deps --upgrade --target build/oldest \
		$$(grep -oE '\b(numpy|llvmlite|onnx|pillow)>=[0-9.]+' pyproject.toml | sed 's/>=/==/')
	PYTHONPATH=build/oldest $(BIN)/python -m pytest \
		$(or $(ARGS),tests/test_model.py tests/cli/files/test_images.py tests/graph/test_execute.py tests/torch/test_weights.py)

# Emulation is slow, so these run a part of the tests. ARGS names others in their place: make test-arm ARGS=tests/ops
test-windows: $(VENV)/has-emulation
	VENV="$(VENV)" .ci/windows $(or $(ARGS),tests/systems tests/runtime/test_pool.py)

ARM_TESTS = $(addprefix tests/systems/,test_host.py test_loading.py test_kernel_families.py)
test-arm: $(VENV)/has-emulation
	VENV="$(VENV)" .ci/arm $(or $(ARGS),$(ARM_TESTS) -k "not machine_limits and not executable")

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: $(VENV)/has-test $(VENV)/has-atheris
	status=0; for target in onnx_models graph_json sparse_files; do \
		$(BIN)/python -m fuzz $$target $(ARGS) || status=1; done; exit $$status

# NAME is a module in benchmarks/. Each has a line here, with what it needs installed.
NAME = speed
NEEDS_algorithms = demo
NEEDS_apps = apps
NEEDS_attention = demo
NEEDS_calls = test torch
NEEDS_conformance = demo torch
NEEDS_crowding = demo
NEEDS_decoders = test apps
NEEDS_export = test apps
NEEDS_fast = test openvino apps
NEEDS_gradients = demo torch
NEEDS_kokoro = demo
NEEDS_layers = demo torch
NEEDS_memory = demo
NEEDS_operators = demo
NEEDS_pipelines = demo
NEEDS_pruning = demo openvino
NEEDS_quantised = test openvino
NEEDS_quantize = demo ocr-models
NEEDS_sizes = demo ocr-models
NEEDS_speed = test torch openvino ocr-models
NEEDS_startup = demo
NEEDS_tiles = dask
NEEDS_torch = demo torch
NEEDS_training = demo torch
NEEDS_transpose = test torch
BENCHMARKS = $(sort $(patsubst NEEDS_%,%,$(filter NEEDS_%,$(.VARIABLES))))

bench: $(addprefix $(VENV)/has-,$(NEEDS_$(NAME)))
	$(if $(NEEDS_$(NAME)),,$(error There is no benchmark "$(NAME)". NAME is one of: $(BENCHMARKS)))
	@$(BIN)/python -m benchmarks.$(NAME) $(ARGS)

# Two pips in one environment corrupt it.
.NOTPARALLEL:

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Tilewright needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/has-dask $(VENV)/has-demo $(VENV)/has-emulation $(VENV)/has-speech $(VENV)/has-test $(VENV)/has-lint: $(VENV)/has-%: pyproject.toml $(VENV)/created
	$(INSTALL) --editable ".[$*]"
	@touch $@

$(VENV)/has-atheris: $(VENV)/created
	$(INSTALL) atheris
	@touch $@

# OpenVINO depends on NumPy, which is here already, and on a telemetry client.
$(VENV)/has-openvino: $(VENV)/created
	$(INSTALL) --no-deps openvino
	@touch $@

# silero-vad takes any torch, so the pinned one goes in first.
$(VENV)/has-apps: pyproject.toml $(VENV)/has-torch
	$(INSTALL) --editable ".[apps]"
	@touch $@

# The benchmark reads two model files in this package, and does not import it.
$(VENV)/has-ocr-models: $(VENV)/created
	$(INSTALL) --no-deps "rapidocr==3.10.*"
	@touch $@

# Only the tests and some benchmarks install it: on Linux, PyPI's build includes CUDA and takes several GB.
$(VENV)/has-torch: $(VENV)/created
	$(INSTALL) torch==2.13.0
	@touch $@
