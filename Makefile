PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 PYTHONHASHSEED=0 $(BIN)/pytest --numprocesses 2 --dist loadfile \
	--no-loadscope-reorder --hypothesis-profile ci --durations 10
FOLDERS := schemas pipelines model jobs dags
# Or each of the many processes that the tests start would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

UV := $(BIN)/uv --quiet
EXTRAS = $(filter-out dev,$(shell $(BIN)/python -c \
	"import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies'])"))
LOWEST := build/compat/lowest
CLUSTER := build/compat/cluster
pytest_in = OMP_NUM_THREADS=1 PYTHONHASHSEED=0 $(1)/bin/pytest \
	-p no:cacheprovider --hypothesis-profile ci --durations 5
# Between them, these put each dependency to its main uses.
LOWEST_TESTS := \
	tests/jobs/test_worked_example.py tests/jobs/test_demo.py tests/jobs/test_config.py \
	tests/jobs/test_check.py tests/jobs/test_monitoring.py tests/jobs/init/test_draft.py \
	tests/jobs/checkpoints tests/jobs/lakes tests/pipelines/sources \
	tests/stores/test_lakes.py::test_a_lakes_whole_life \
	tests/jobs/serving/test_history_store.py::test_workers_that_load_and_write_at_once_lose_nothing \
	tests/jobs/serving/test_history_store.py::test_no_message_repeats_a_password \
	tests/jobs/test_compare.py::test_lightgbm_and_a_model_of_ones_own_are_measured_on_the_same_rows \
	tests/jobs/test_compare.py::test_the_table_holds_what_the_runs_measured \
	"tests/reference/test_engines.py::test_a_range_build[0]"
CLUSTER_TESTS := \
	tests/reference/test_engines.py::test_spark_connect_from_a_client_with_no_java \
	"tests/reference/test_engines.py::test_logins_in_logs_that_name_every_user[spark-1000]" \
	tests/jobs/engines/test_spark.py tests/jobs/engines/test_delta_spark.py \
	tests/dags/test_dags.py::test_parsing_gives_three_dags_and_imports_no_engine \
	tests/dags/test_dags.py::test_each_day_is_scheduled_whole_and_once \
	tests/dags/test_dags.py::test_a_missing_column_is_not_retried \
	tests/dags/test_dags.py::test_a_run_builds_the_day_before_in_the_pipeline_s_zone

.PHONY: install azurite demo quick test lint wheel compat compat-lowest compat-cluster gpu

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]"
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

# Installs a built wheel into an empty environment, and builds and trains away from the checkout.
wheel: install
	rm -rf build/wheel && $(BIN)/uv build --quiet --out-dir build/wheel
	$(BIN)/uv venv --quiet --python $(BIN)/python build/wheel/venv
	$(BIN)/uv pip install --quiet --python build/wheel/venv/bin/python build/wheel/*.whl
	cd build/wheel && export OMP_NUM_THREADS=1 NUMBA_OPT=0 && \
		venv/bin/ctxunits simulate shop --days 3 --requests 100 && \
		venv/bin/ctxunits build shop/pipeline.yaml && \
		venv/bin/ctxunits train shop/pipeline.yaml --out run --max-steps 3

# Tests the lowest declared version of each dependency, in two environments. `-j2` runs both at once.
compat: compat-cluster compat-lowest

# With no transitive dependency to raise one, these are the bounds themselves.
build/compat/bounds.txt: pyproject.toml .venv/installed
	mkdir -p $(@D) && rm -f $@
	$(UV) pip compile pyproject.toml --python $(BIN)/python --resolution lowest-direct --no-deps \
		$(addprefix --extra ,$(EXTRAS)) --output-file $@

# All but Spark and Airflow. Its torch borrows the CUDA libraries of .venv, only to be imported.
compat-lowest: build/compat/bounds.txt
	$(UV) venv --clear --python $(BIN)/python $(LOWEST)
	$(UV) pip compile pyproject.toml --python $(LOWEST) --constraints $< --no-annotate \
		$(addprefix --extra ,$(filter-out airflow connect spark,$(EXTRAS))) --output-file $(LOWEST)/all.txt
	$(BIN)/uv pip freeze --python $(BIN)/python | grep -o '^nvidia-[^=]*=' | \
		grep -v -f - -e '^triton=' $(LOWEST)/all.txt > $(LOWEST)/pins.txt
	$(UV) pip install --python $(LOWEST) --no-deps --requirements $(LOWEST)/pins.txt --editable .
	$(UV) pip install --python $(LOWEST) --constraints $(LOWEST)/pins.txt \
		pytest gcp-storage-emulator hypothesis jsonschema "moto[s3,server]" \
		"pyiceberg[sql-sqlite]" webdataset
	$(foreach cuda,$(wildcard .venv/lib/*/site-packages/nvidia), \
		cp -rsf $(abspath $(cuda)) $(LOWEST)/lib/*/site-packages/)
	NUMBA_CACHE_DIR=build/compat/kernels $(call pytest_in,$(LOWEST)) -m "not spark" $(LOWEST_TESTS)

# Spark 3.5 and Airflow 3.1 beside the newest of all else, and without torch, as on a cluster.
# That Airflow's own timetable loses the day before a skipped midnight, as docs/airflow.md says.
compat-cluster: build/compat/bounds.txt
	$(UV) venv --clear --python $(BIN)/python $(CLUSTER)
	grep -E '^(pyspark|delta-spark|apache-airflow)=' $< > $(CLUSTER)/pins.txt
	$(UV) pip install --python $(CLUSTER) --constraints $(CLUSTER)/pins.txt \
		--constraints tests/dags/oldest-airflow.txt --excludes training-only.txt \
		--editable ".[airflow,connect]" pytest hypothesis
	$(call pytest_in,$(CLUSTER)) -k "not Santiago" $(CLUSTER_TESTS)

# For a GPU host with its own torch, on which nothing is installed.
gpu: build/linked
	PYTHONPATH=build/linked $(PYTHON) -m benchmarks.gpu $(ARGS)

# The package as it installs, made of links: for tools that cannot follow an editable install.
build/linked:
	mkdir -p $@/ctxunits
	ln -s $(addprefix ../../../,src/ctxunits/__init__.py $(FOLDERS)) $@/ctxunits/
