PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 PYTHONHASHSEED=0 $(BIN)/pytest --numprocesses 2 --dist loadfile \
	--hypothesis-profile ci --durations 10
FOLDERS := schemas pipelines model jobs dags

.PHONY: install azurite demo quick test lint wheel gpu

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[dev]"
	touch $@

# Microsoft's test server for Azure Storage. Without it, the tests of that store are skipped.
azurite:
	npm install --prefix build/azurite --no-audit --no-fund --loglevel error azurite@3.35.0

demo: install
	$(BIN)/ctxunits demo

# What it lists as its slowest tests, if anything, is due for the marker `slow`.
quick: install
	$(PYTEST) --durations-min 3 \
		-m "not (slow or spark or delta_spark or airflow or s3 or kernels or serving or real_data or gpu)"

test: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Installs a built wheel into an empty environment, and runs the demo away from the checkout.
wheel: install
	rm -rf build/wheel && $(BIN)/uv build --quiet --out-dir build/wheel
	$(BIN)/uv venv --quiet --python $(BIN)/python build/wheel/venv
	$(BIN)/uv pip install --quiet --python build/wheel/venv/bin/python build/wheel/*.whl
	cd build/wheel && OMP_NUM_THREADS=1 venv/bin/ctxunits demo demo

# For a GPU host with its own torch, on which nothing is installed.
gpu: build/linked
	PYTHONPATH=build/linked $(PYTHON) -m benchmarks.gpu $(ARGS)

# The package as it installs, made of links: for tools that cannot follow an editable install.
build/linked:
	mkdir -p $@/ctxunits
	ln -s $(addprefix ../../../,src/ctxunits/__init__.py $(FOLDERS)) $@/ctxunits/
