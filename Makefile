PYTHON ?= python3
PROFILE ?= cpu real
MEASURE ?= nothing
BIN := .venv/bin
READY := .venv/.ready
# One worker with one thread for each core. A worker can hold several gigabytes of models.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo figures lab export test test-quick lint test-notebooks test-smoke test-slow site

demo: $(READY)
	$(BIN)/memlab demo

figures: $(READY)
	for profile in $(PROFILE); do $(BIN)/memlab reproduce --profile $$profile --measure $(MEASURE) || exit; done

lab: $(READY)
	$(BIN)/jupyter lab nbs/index.ipynb

export: $(READY)
	$(BIN)/ruff format .
	$(BIN)/nbdev-export

test: lint
	$(PYTEST)

test-quick: $(READY)
	$(PYTEST) --quick -rfE

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-notebooks: $(READY)
	$(PYTEST) tests/test_notebooks.py

test-smoke: $(READY)
	$(BIN)/pytest -m smoke

test-slow: $(READY)
	$(PYTEST) -m slow

site: $(READY)
	@command -v quarto > /dev/null || { echo "The site needs quarto on PATH."; exit 1; }
	rm -rf _docs
	$(BIN)/python tools/build_site.py _docs

$(READY): settings.ini constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,lab,qlora,ray]"
	touch $@
