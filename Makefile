# Each target sets up what it needs in .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
PIP_INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --no-compile --no-deps
UV_INSTALL_IN := $(BIN)/uv pip install --quiet --python
UV_INSTALL := $(UV_INSTALL_IN) .venv --constraint constraints.txt
TRANSFORMERS := $(shell sed -n 's/^ *"\(transformers>[^"]*\)",$$/\1/p' pyproject.toml)

.PHONY: demo test test-exhaustive test-newest test-oldest test-newest-transformers lint docs tutorial site

demo: .venv/ingest
	$(BIN)/saedb demo

test: .venv/dev
	$(BIN)/pytest -n 2

test-exhaustive: .venv/dev
	$(BIN)/pytest -n 2 -m exhaustive

# The next two targets test the ends of the declared ranges, each in an environment of its own.
# transformer-lens caps transformers, so the newest transformers is a constraint.
test-newest: build/transformers.txt
	$(BIN)/uv venv --quiet --clear --python .venv build/newest
	grep '^transformers==' $< | $(UV_INSTALL_IN) build/newest --constraint - --editable '.[dev]'
	$(UV_INSTALL_IN) build/newest --no-deps eai-delphi
	build/newest/bin/pytest -n 2

# The test tools have no lower bounds, so they are installed in a second step.
test-oldest: .venv/ingest
	$(BIN)/uv venv --quiet --clear --python .venv build/oldest
	$(UV_INSTALL_IN) build/oldest --resolution lowest-direct \
		--editable '.[cluster,embeddings,explain,remote]'
	$(UV_INSTALL_IN) build/oldest --editable '.[dev]'
	$(UV_INSTALL_IN) build/oldest --no-deps eai-delphi
	build/oldest/bin/pytest -n 2

# For CI: the newest transformers, and the packages that it needs changed, shadow the pinned ones.
test-newest-transformers: build/transformers.txt .venv/dev
	rm -rf build/transformers
	grep -vixFf constraints.txt $< | $(UV_INSTALL_IN) .venv --no-deps --target build/transformers -r -
	OMP_NUM_THREADS=1 PYTHONPATH=build/transformers $(BIN)/pytest \
		tests/ingest/model/test_families.py tests/ingest/model/test_batching.py

# uv keeps the versions that its output file already has, where it can.
.PHONY: build/transformers.txt
build/transformers.txt: .venv/ingest
	mkdir -p build && cp constraints.txt $@
	echo '$(TRANSFORMERS)' | $(BIN)/uv pip compile - --quiet --python .venv --no-annotate \
		--no-header --upgrade-package transformers --output-file $@

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy

docs: .venv/dev
	$(BIN)/python docs/reference.py
	$(BIN)/python docs/notebook.py

# Runs the tutorial, and puts its outputs and its figure into the page and the notebook.
tutorial: .venv/dev
	rm -rf build/tutorial && mkdir -p build/tutorial
	$(BIN)/python docs/notebook.py --run build/tutorial

site: .venv/dev
	$(BIN)/mkdocs build

# uv is several times as fast. pip installs torch, since its configuration may select the build.
.venv/ingest: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(PIP_INSTALL) uv torch
	$(UV_INSTALL) --editable '.[ingest]'
	touch $@

# Delphi writes the cache that a test imports. Its own dependencies are large, and not needed.
.venv/dev: .venv/ingest
	$(UV_INSTALL) --editable '.[dev]'
	$(UV_INSTALL) --no-deps eai-delphi
	touch $@
