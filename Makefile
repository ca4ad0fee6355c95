PYTHON ?= python3
LOCK := requirements-dev.lock
BIN := .venv/bin
DEMO := cd example && ../.venv-demo/bin/run-tests

.PHONY: help test test-all test-browsers test-cluster test-oracle test-heavy test-plugins test-suites \
	test-windows test-arm test-plain hunt lint demo demo-lanes demo-faults bench soak matrix generated lock

help: ## List the targets
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 15

test: .venv/ready ## Prove our lanes, and run our tests through run-tests
	$(BIN)/run-tests check
	$(BIN)/run-tests $(ARGS)

test-browsers: .venv/whole ## Test the HTML page in Chromium and Firefox
	$(BIN)/run-tests --lane browsers $(ARGS)

test-cluster: .venv/whole ## Test on a Dask cluster on this machine
	$(BIN)/run-tests --lane cluster $(ARGS)

test-oracle: .venv/ready ## Play a dozen made-up stories against plain pytest
	$(BIN)/run-tests --lane oracle $(ARGS)

test-heavy: .venv/whole ## Install torch, Open MPI, gdb and the like, and run the tests that need them
	.ci/install gdb mpirun:openmpi-bin shellcheck valgrind
	$(BIN)/python -m pip install --quiet --no-compile -c $(LOCK) torch==2.13.0
	$(BIN)/run-tests --lane heavy $(ARGS)

test-plugins: .venv-plugins/ready ## Compare with plain pytest under each popular plugin
	.ci/install chromium pg_config:postgresql,postgresql-common
	.venv-plugins/bin/run-tests --lane plugins $(ARGS)

test-all: test test-oracle test-cluster test-browsers test-heavy test-plugins test-windows test-arm test-suites ## Every target that tests

test-suites: .venv-suites/ready ## Compare with plain pytest on public suites
	.venv-suites/bin/python tools/suites.py $(ARGS)

hunt: .venv/whole ## Hold new random suites and runs against plain pytest, for an hour
	PYTHONPATH=tests:tools $(BIN)/python -m oracle.hunt $(ARGS)

test-plain: .venv/whole ## Run our tests under plain pytest
	$(BIN)/pytest $(ARGS)

test-windows: .venv/ready ## Set Wine up, and test with a Windows Python there
	.ci/install wine:wine,wine64
	$(BIN)/python tests/windows/wine.py
	$(BIN)/pytest tests/windows -n3 $(ARGS)

test-arm: .venv/ready ## Run the example and many faults on emulated aarch64, as in a container
	.ci/install cpio qemu-system-aarch64:qemu-system-arm \
		aarch64-linux-gnu-gcc:gcc-aarch64-linux-gnu,libc6-dev-arm64-cross
	$(BIN)/pytest tests/arm $(ARGS)

lint: .venv/whole ## ruff, strict mypy for three platforms, and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform linux --cache-dir .mypy_cache/linux
	$(BIN)/mypy --platform darwin --cache-dir .mypy_cache/darwin
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 \
		--follow-imports silent --exclude 'system/(forks|posix|linux|macos)'
	$(BIN)/lint-imports

demo: .venv-demo/ready ## Run the example suite's arm_ci tests
	$(DEMO) --marker arm_ci

demo-lanes: .venv-demo/ready ## Prove the example's partition, and run it on four made-up devices
	$(DEMO) check
	$(DEMO) --lane a2a3 --devices 0-3

demo-faults: .venv-demo/ready ## Watch a segfault and a hang be survived; the run is red
	$(DEMO) --lane faults; test $$? = 1

bench: .venv-bench/ready ## Time run-tests against pytest, xdist and a shell loop
	.venv-bench/bin/python tools/bench.py $(ARGS)

soak: .venv-demo/ready ## In each mode: 1,000 files with random faults, then 100,000 tests
	.venv-demo/bin/python tools/soak.py $(ARGS)

matrix: .venv/whole ## Test on Python 3.10, 3.13 and 3.14, with the oldest and newest dependencies
	$(BIN)/python tools/matrix.py $(ARGS)

generated: .venv/ready .venv-demo/ready ## Rewrite the two schemas and the README's picture
	$(BIN)/python tools/schema.py > docs/results.schema.json
	$(BIN)/python tools/config_schema.py > docs/config.schema.json
	.venv-demo/bin/python tools/picture.py > docs/run.svg

lock: .venv/whole ## Update the lock files
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.10 --no-header \
		--no-annotate --extra cluster --group dev pyproject.toml -o $(LOCK)
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.10 --no-header \
		--no-annotate -c $(LOCK) --group test pyproject.toml -o requirements-test.lock
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.10 --no-header \
		--no-annotate --group popular-plugins pyproject.toml -o requirements-plugins.lock

# `make test` installs only what it needs. The other targets add the rest of the lock.
.venv/whole: .venv/ready
	$(BIN)/python -m pip install --quiet -r $(LOCK)
	touch $@

.venv/ready: PACKAGES := -r requirements-test.lock
.venv/ready: requirements-test.lock
.venv-bench/ready: PACKAGES := -r tools/bench-requirements.txt
.venv-suites/ready: PACKAGES := -r tools/suite-requirements.txt
.venv-suites/ready: tools/suite-requirements.txt
.venv-plugins/ready: LOCK := requirements-plugins.lock
.venv-plugins/ready: PACKAGES := --no-compile -r requirements-plugins.lock
.venv-plugins/ready: requirements-plugins.lock
%/ready: pyproject.toml $(LOCK)
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet -c $(LOCK) $(PACKAGES) -e .
	touch $@
