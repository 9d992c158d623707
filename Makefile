PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin
export PATH := $(CURDIR)/.tools/bin:$(PATH):/usr/sbin

# The benchmarks keep records as any job does, but not among the user's own.
drill fleet-drill bench scale survival: export XDG_STATE_HOME := $(CURDIR)/.tools/state

.PHONY: demo test test-gpu test-frameworks test-versions test-stores lint generate drill fleet-drill bench scale survival clean

demo: $(VENV)/.demo
	$(BIN)/otel-train demo

# Under PYTHONDONTWRITEBYTECODE, each process that the tests start would otherwise compile the package again.
# By default the files with the fewest tests would run last, and those are the ones that wait longest.
test: $(VENV)/.dev
	scripts/install-test-tools $(BIN)/python
	$(BIN)/python -m compileall -q otel_train
	$(BIN)/pytest --numprocesses=3 --dist=loadfile --no-loadscope-reorder $(PYTEST_ARGS)

# A machine with a GPU has its own torch and often no network, so this installs nothing.
test-gpu:
	$(PYTHON) -m pytest -q tests/gpu -m gpu --gpu-table $(PYTEST_ARGS)

test-frameworks: $(VENV)/.dev
	scripts/install-frameworks $(PYTHON)
	$(BIN)/pytest tests/frameworks $(PYTEST_ARGS)

# The alert tests find Prometheus 3 and its promtool first on the PATH.
test-stores: $(VENV)/.dev
	scripts/install-test-tools $(BIN)/python
	scripts/install-stores
	PATH="$(CURDIR)/.tools/stores/usr/bin:$$PATH" $(BIN)/pytest tests/alerts tests/stores \
		--ignore=tests/alerts/test_drill.py $(PYTEST_ARGS)

test-versions:
	scripts/test-versions $(OLDEST_PYTHON) $(NEWEST_PYTHON)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

generate: $(VENV)/.dev
	$(BIN)/python -m grafana.generator
	$(BIN)/python scripts/metrics_doc.py > docs/metrics.md
	$(BIN)/python scripts/kustomize_components.py

drill: $(VENV)/.dev
	scripts/install-test-tools $(BIN)/python
	$(BIN)/python -m benchmarks.time_to_notification

# In a PID namespace, so that no job outlives an interrupted drill.
fleet-drill: $(VENV)/.dev
	scripts/install-test-tools $(BIN)/python
	unshare --map-root-user --pid --fork --mount-proc --kill-child $(BIN)/python -m benchmarks.fleet_drill

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.step_overhead
	$(BIN)/python -m benchmarks.footprint_at_start
	$(BIN)/python -m benchmarks.scrape_cost
	$(BIN)/python -m benchmarks.diagnosis_cost
	$(BIN)/python -m benchmarks.hook_overhead
	$(BIN)/python -m benchmarks.launched_job
	$(BIN)/python -m benchmarks.sidecar_footprint
	$(BIN)/python -m benchmarks.log_reading
	$(BIN)/python -m benchmarks.log_following
	$(BIN)/python -m benchmarks.records_cost

scale: $(VENV)/.dev
	scripts/install-test-tools $(BIN)/python
	$(BIN)/python -m benchmarks.prometheus_at_scale

survival: $(VENV)/.dev
	$(BIN)/python -m benchmarks.survival

clean:
	rm -rf $(VENV) .venv-* .tools

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml requirements/dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint requirements/dev.txt --editable '.[torch]'
	touch $@

$(VENV)/.dev: pyproject.toml requirements/dev.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --requirement requirements/dev.txt --editable '.[torch,notify,otlp]'
	touch $@
