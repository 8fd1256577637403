PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `make serve`, or for pytest under `make test`.
ARGS ?=

.PHONY: serve test lint

serve: .venv/.serve
	.venv/bin/dist-engine serve $(MODEL) $(ARGS)

test: .venv/.test
	.venv/bin/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install -c constraints.txt -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install -c constraints.txt -e '.[test]'
	touch $@ .venv/.serve
