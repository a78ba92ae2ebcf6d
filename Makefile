PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt $(PIP_FLAGS)
# Installing also fetches the web page's libraries, and bundles the page.
PAGE_MODULES := $(shell find raytrain/server/page -name '*.js' -not -path '*/vendor/*')
INSTALL_INPUTS := pyproject.toml constraints.txt hatch_build.py package.json package-lock.json $(PAGE_MODULES)

.PHONY: install quickstart test test-long lint lint-page docs

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: $(INSTALL_INPUTS) | $(BIN)/pip
	$(PIP) --editable .
	touch $@

.venv/installed-dev: $(INSTALL_INPUTS) | $(BIN)/pip
	$(PIP) --editable '.[dev]'
	touch .venv/installed $@

node_modules/.package-lock.json: package.json package-lock.json
	npm ci --no-audit --no-fund --loglevel=error

install: .venv/installed

quickstart: .venv/installed
	@$(BIN)/python examples/quickstart.py

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder -m "not long"

# These often wait for a timeout or a process, so a third worker keeps two cores busy.
test-long: .venv/installed-dev
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder -m long

lint-page: node_modules/.package-lock.json
	npm run --silent lint

lint: .venv/installed-dev lint-page
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python -m tests.manual.references
	$(BIN)/python -m tests.release.surface
