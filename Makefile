PYTHON ?= python3
PROFILE ?= cpu
BIN := .venv/bin
READY := .venv/.ready
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo figures lab export test lint test-notebooks test-python test-smoke test-slow test-first-half test-second-half site

demo: $(READY)
	$(BIN)/memlab demo

figures: $(READY)
	$(BIN)/memlab reproduce --profile $(PROFILE)

lab: $(READY)
	$(BIN)/jupyter lab nbs/index.ipynb

export: $(READY)
	$(BIN)/ruff format .
	$(BIN)/nbdev-export

test: lint test-notebooks
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 test-first-half test-second-half

# Two halves of about equal length, one for each core.
SECOND_HALF := tests/test_repository.py tests/test_interruptions.py tests/test_plugin.py tests/test_verdicts.py
SECOND_HALF += tests/test_decoder.py tests/test_cuda_training.py tests/test_transformers.py tests/test_checkpoints.py

test-first-half: $(READY)
	$(BIN)/pytest $(addprefix --ignore=,$(SECOND_HALF))

test-second-half: $(READY)
	$(BIN)/pytest -m 'not slow' $(SECOND_HALF)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Two notebooks run at once, so each gets one thread.
test-notebooks: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python tests/run_notebooks.py

test-python: $(READY)
	$(BIN)/pytest

test-smoke: $(READY)
	$(BIN)/pytest -m smoke

test-slow: $(READY)
	$(BIN)/python tests/run_notebooks.py --slow
	$(BIN)/pytest -m slow

site: $(READY)
	@command -v quarto > /dev/null || { echo "The site needs quarto on PATH."; exit 1; }
	rm -rf _docs
	$(BIN)/python tools/build_site.py _docs

$(READY): settings.ini constraints.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev,lab,qlora,ray]"
	touch $@
