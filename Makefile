PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint docs bench bench-all weights segmentation-weights gpu-check

demo: $(VENV)/built
	$(BIN)/mmreg demo

# Many tests start a process, which would otherwise compile the package again where bytecode is turned off.
test: $(VENV)/developing
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(VENV)/developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/developing
	$(BIN)/mkdocs build --strict

bench: $(VENV)/developing
	$(BIN)/pytest bench --benchmark-quiet -m 'not long' $(OPTIONS)

# In a separate environment, since the baselines need older NumPy and SciPy. FireANTs pins an old SimpleITK.
# ANTsPy has no build for Python 3.14, which pyenv would otherwise select.
bench-all:
	PYENV_VERSION=3.13 $(MAKE) PYTHON=python3.13 VENV=build/baselines build/baselines/developing
	build/baselines/bin/pip install --quiet antspyx itk-elastix hydra-core pandas tqdm
	build/baselines/bin/pip install --quiet --no-deps fireants
	build/baselines/bin/pytest bench --benchmark-quiet $(OPTIONS)

# The shipped U-Net. ACDC's licence is non-commercial, so it must not be among the data.
MMREG_DATA ?= ../shared/data
weights: $(VENV)/built
	OMP_NUM_THREADS=1 $(BIN)/mmreg train $(MMREG_DATA)/sunnybrook/train --out out/cardiac2d.safetensors --overwrite \
		--label-weight 0.4 --phantoms 20 --updates 6000 --validate-every 3000 --device cpu \
		--integrator graded-rk4 --steps 3 --levels 4,12,1,2 --refine 12 --rate 5 --smoothness 4.5 --rotation 0.3
	cp out/cardiac2d.safetensors python/mmreg/models/

# The shipped segmentation network, likewise without ACDC.
segmentation-weights: $(VENV)/built
	OMP_NUM_THREADS=1 $(BIN)/mmreg train $(MMREG_DATA)/sunnybrook_uncropped/train --task segmentation \
		--out out/segmentation2d.safetensors --overwrite --updates 10000 --validate-every 2500 --phantoms 16 \
		--held-out 0.07 --device cpu
	cp out/segmentation2d.safetensors python/mmreg/models/

# Offline, with the packages that $(PYTHON) already has. DEVICE=cpu rehearses it without a GPU.
DEVICE ?= cuda
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -P bench/gpu_check.py --device $(DEVICE)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=26.2'

# The extra that matches the installed torch: cuda12, cuda13, or none for a build without CUDA.
CUDA_EXTRA = $(shell $(BIN)/python -c "import torch; v = torch.version.cuda; print('cuda' + v.split('.')[0] if v else '')")
SOURCES := pyproject.toml CMakeLists.txt $(shell find csrc -type f)

$(VENV)/torch: | $(BIN)/python
	$(INSTALL) torch numpy
	touch $@

# The kernels need no dependency, so with --jobs they compile while the dependencies install.
$(VENV)/kernels: $(SOURCES) | $(BIN)/python
	$(INSTALL) --no-deps --editable .
	touch $@

$(VENV)/dependencies: pyproject.toml $(VENV)/torch
	$(INSTALL) --only-deps '.$(CUDA_EXTRA:%=[%])'
	touch $@

$(VENV)/dev-dependencies: pyproject.toml $(VENV)/torch
	$(INSTALL) --only-deps '.[$(CUDA_EXTRA:%=%,)dev]'
	touch $(VENV)/dependencies $@

$(VENV)/built: $(VENV)/dependencies $(VENV)/kernels
	touch $@

$(VENV)/developing: $(VENV)/dev-dependencies $(VENV)/kernels
	touch $@
