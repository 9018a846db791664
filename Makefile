# PYTHON only installs uv. uv finds or downloads the interpreter that .python-version names.
PYTHON ?= python3
PYTHON_VERSION := $(shell cat .python-version)
VENV ?= .venv
PEERS_VENV := .venv-peers
UV_VENV := .venv-uv
BIN := $(abspath $(VENV))/bin

# Set UV to use an installed uv instead.
ifndef UV
UV := $(UV_VENV)/bin/uv
UV_STAMP := $(UV_VENV)/.installed
endif

# With --only-binary, a dependency that has no wheel fails by name and is never compiled.
UV_INSTALL = $(UV) pip install --quiet --only-binary :all: --compile-bytecode
INSTALL = $(UV_INSTALL) --python $(VENV) --constraints constraints.txt
UV_COMPILE = $(UV) pip compile --quiet --only-binary :all: --python $(VENV) --no-annotate \
	--custom-compile-command 'make constraints'
# lume-pva requires pvua, which is pure Python and published only as an sdist.
PEERS_OPTIONS := --group peers --no-binary pvua

# Create the virtual environment $(1), unless it exists and runs PYTHON_VERSION.
create_venv = $(1)/bin/python --version 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' || \
	$(UV) venv --quiet --clear --seed --python $(PYTHON_VERSION) $(1)

.PHONY: demo test bench lint check-installs constraints install install-peers install-pydm
.PHONY: model-lebt model-lebt-phase-space model-rfq model-rfq-design

demo: $(VENV)/.runtime-installed
	@exec $(BIN)/beamtwin demo

# Without bytecode files, each process would compile the package. tests/support/scheduling.py explains the 5 workers.
test: install
	env -u PYTHONDONTWRITEBYTECODE $(BIN)/pytest -n 5 --dist loadfile --no-loadscope-reorder

bench: install install-peers
	@env -u PYTHONDONTWRITEBYTECODE $(BIN)/python benchmarks/speed_table.py $(PARTS)

# mypy finds the package by its directory's name, which is not the checkout's.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	root=$$(mktemp -d) && trap 'rm -r "$$root"' EXIT && ln -s "$(CURDIR)" "$$root/beamtwin" && cd "$$root" && \
		$(BIN)/mypy --strict --config-file beamtwin/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -p beamtwin
	$(BIN)/lint-imports

check-installs: install $(UV_STAMP)
	$(BIN)/python .ci/check_installs.py --uv $(UV) $(OPTIONS)

model-lebt: install
	$(BIN)/beamtwin generate lebt --samples 1000000 --seed 1 --out build/lebt.parquet
	$(BIN)/beamtwin train lebt --data build/lebt.parquet --out config/machines/lebt

model-lebt-phase-space: install
	$(BIN)/beamtwin generate lebt-phase-space --samples 430000 --seed 1 --out build/lebt-phase-space.h5
	$(BIN)/beamtwin train lebt-phase-space --data build/lebt-phase-space.h5 --out config/machines/lebt-phase-space

model-rfq: install
	$(BIN)/beamtwin generate rfq --samples 80000 --seed 1 --out build/rfq.parquet
	$(BIN)/beamtwin train rfq --data build/rfq.parquet --out config/machines/rfq

model-rfq-design: install
	$(BIN)/beamtwin generate rfq-design --samples 217292 --seed 1 --out build/rfq-design.parquet
	$(BIN)/beamtwin train rfq-design --data build/rfq-design.parquet --recipe thorough --test-split \
		--out config/machines/rfq-design

# Pin the latest releases that pyproject.toml allows.
constraints: | $(VENV)/.runtime-installed $(UV_STAMP)
	$(UV_COMPILE) --upgrade pyproject.toml --all-extras --group installer --output-file constraints.txt
	$(UV_COMPILE) --upgrade pyproject.toml --extra dev $(PEERS_OPTIONS) --output-file benchmarks/constraints.txt

install: $(VENV)/.dev-installed

install-peers: $(PEERS_VENV)/.installed

install-pydm: install $(UV_STAMP)
	$(INSTALL) --editable '.[pydm]'

# PYTHON runs outside the checkout, where a pyenv shim would fail if pyenv lacked PYTHON_VERSION.
$(UV_VENV)/.installed: constraints.txt
	cd / && $(PYTHON) -m venv --clear "$(abspath $(UV_VENV))"
	$(UV_VENV)/bin/python -m pip install --quiet --only-binary :all: --constraint constraints.txt uv
	touch $@

$(VENV)/.runtime-installed: pyproject.toml constraints.txt .python-version | $(UV_STAMP)
	@echo "Installing beamtwin into $(VENV), on Python $(PYTHON_VERSION)."
	@$(call create_venv,$(VENV))
	$(INSTALL) --editable .
	touch $@

$(VENV)/.dev-installed: $(VENV)/.runtime-installed | $(UV_STAMP)
	$(INSTALL) --editable '.[dev]'
	touch $@

$(PEERS_VENV)/.installed: pyproject.toml benchmarks/constraints.txt .python-version | $(UV_STAMP)
	@$(call create_venv,$(PEERS_VENV))
	$(UV_INSTALL) --python $(PEERS_VENV) --constraints benchmarks/constraints.txt $(PEERS_OPTIONS) --editable '.[dev]'
	touch $@
