PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# More flags for `make serve`, or for pytest under `make test` and `make test-all`.
ARGS ?=

.PHONY: serve test test-all lint test-clients test-agents test-trl

serve: .venv/.serve
	.venv/bin/dist-engine serve $(MODEL) $(ARGS)

# All that runs in one process, and a test across each process boundary.
test: .venv/.test
	.venv/bin/pytest -n 2 --dist loadfile -m "not slow" $(ARGS)

# Also clusters, installs, published models, the other GPUs' compilation, and the other tests that start many processes.
test-all: .venv/.test
	.venv/bin/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.test
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# lm-eval and guidellm against the server. They bring many packages, so they get a venv of their own.
test-clients: .venv/.test
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/pip install 'lm-eval[api]==0.4.13' guidellm==0.8.1 accelerate $$(grep -E '^(torch|transformers)==' constraints.txt)
	PATH="$$PATH:$(CURDIR)/.venv-clients/bin" .venv/bin/pytest tests/server/test_clients.py

# codex and opencode against the server. They contact their makers by default, so no install script runs, and the
# tests run in a network namespace that has only loopback. It needs Linux, npm, unshare and ip.
test-agents: .venv/.test
	npm install --prefix .venv-agents --ignore-scripts --no-audit --no-fund @openai/codex@0.177.4 opencode-ai@1.19.5
	AGENT_PROGRAMS=$(CURDIR)/.venv-agents/node_modules unshare --map-root-user --net --pid --fork --mount-proc --kill-child \
		sh -c 'ip link set lo up && .venv/bin/pytest tests/server/test_agent_programs.py $(ARGS)'

# TRL's GRPOTrainer against the server. Its packages go into a folder of their own, and it uses the tests' torch.
test-trl: .venv/.test
	.venv/bin/pip install --target .venv-trl --upgrade --no-deps trl==1.21.0 datasets==4.7.0 pandas==3.1.2 pyarrow==21.0.0 \
		dill==0.4.0 multiprocess==0.70.18 xxhash==4.1.0 python-dateutil==4.0.0 six==1.17.0 httpx==0.28.1 httpcore==1.0.9
	TRL_DIR=$(CURDIR)/.venv-trl .venv/bin/pytest tests/rl/test_trl.py $(ARGS)

.venv/bin/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install -c constraints.txt -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt | .venv/bin/pip
	.venv/bin/pip install -c constraints.txt -e '.[test]'
	touch $@ .venv/.serve
