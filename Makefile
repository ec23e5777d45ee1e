PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
DOWNLOAD := $(BIN)/python -m pip download --quiet --disable-pip-version-check --only-binary :all: \
	--no-deps --require-hashes --dest $(VENV)/wheels
UV := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes \
	--no-header --no-annotate
# Under a memory cap, and leaving no process or folder. MEMORY=6GiB sets the cap.
CONTAINED := $(BIN)/python -m tests.contained $(if $(MEMORY),--memory $(MEMORY))
PARALLEL := -n 3 --dist loadfile --no-loadscope-reorder
LOCK := $(UV) pyproject.toml --group build

# The tests start hundreds of processes, which would each compile our source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-sgx faults bench fuzz lint proto docs lock

demo: $(VENV)/.runtime
	@$(BIN)/strongroom demo

test: $(VENV)/.dev $(VENV)/.wheels
	$(CONTAINED) $(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

test-slow: $(VENV)/.dev $(VENV)/.wheels $(VENV)/.model $(VENV)/.sandbox $(VENV)/.provider \
		$(VENV)/.node
	$(CONTAINED) $(BIN)/pytest $(PARALLEL) -m slow $(ARGS)

# For a machine with SGX. COLLATERAL is a JSON file of Intel's collateral for it.
test-sgx: $(VENV)/.dev $(VENV)/.wheels
	$(BIN)/strongroom doctor --backend sgx --collateral "$(COLLATERAL)"
	$(CONTAINED) $(BIN)/pytest -m each_backend --backend sgx --collateral "$(COLLATERAL)" $(ARGS)

# Its evidence is meant to outlast it.
faults: $(VENV)/.dev $(VENV)/.wheels
	$(CONTAINED) $(BIN)/python -m tests.faults --faults 300 --out "$$(mktemp -d -t faults-XXXXXX)" $(ARGS)

bench: $(VENV)/.dev $(VENV)/.wheels
	$(BIN)/python -m benchmarks.images
	$(BIN)/python -m benchmarks.quotes
	$(BIN)/python -m benchmarks.receipts
	$(BIN)/python -m benchmarks.imports
	$(BIN)/python -m benchmarks.scanning
	$(BIN)/python -m benchmarks.false_alarms
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.streaming
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.connect
	$(BIN)/python -m benchmarks.serving
	$(BIN)/python -m benchmarks.bulk
	$(BIN)/python -m benchmarks.many_files
	$(BIN)/python -m benchmarks.pseudonyms
	$(BIN)/python -m benchmarks.sources
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python -m benchmarks.sealed
	$(BIN)/python -m benchmarks.sandbox

# ARGS is the seconds for each parser.
fuzz: $(VENV)/.dev
	$(INSTALL) --require-hashes -r requirements/fuzz.lock
	$(BIN)/python -m tests.fuzz $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf format --diff --exit-code
	scripts/generate-proto --check
	scripts/generate-docs --check

proto: $(VENV)/.dev
	scripts/generate-proto

docs: $(VENV)/.dev
	scripts/generate-docs

lock: $(VENV)/.dev
	$(LOCK) --group dev -o requirements/dev.lock
	$(LOCK) --constraint requirements/dev.lock -o requirements/runtime.lock
	$(LOCK) --extra postgresql --extra s3 --extra vault --extra mcp --extra pkcs11 --extra tower \
		--constraint requirements/dev.lock -o requirements/server.lock
	$(UV) --group agents -o requirements/agents.lock
	$(UV) --group litellm-agents -o requirements/litellm-agents.lock
	$(UV) --group old-agents -o requirements/old-agents.lock
	$(UV) --group fuzz -o requirements/fuzz.lock

$(VENV)/.runtime: requirements/runtime.lock pyproject.toml
	@scripts/prepare-machine $(PYTHON) $(VENV)
	$(INSTALL) --require-hashes -r requirements/runtime.lock
	$(INSTALL) --no-deps --no-build-isolation --editable .
	@touch $@

$(VENV)/.dev: requirements/dev.lock $(VENV)/.runtime
	$(INSTALL) --require-hashes -r requirements/dev.lock
	@touch $@

# The tests serve these from an index of their own, on loopback.
$(VENV)/.wheels: $(wildcard requirements/*agents.lock) $(VENV)/.runtime
	$(DOWNLOAD) -r requirements/agents.lock
	$(DOWNLOAD) -r requirements/litellm-agents.lock
	$(DOWNLOAD) -r requirements/old-agents.lock
	@touch $@

# The sandbox's interpreter, which takes minutes to compile. Tests borrow it.
$(VENV)/.sandbox: enclave/strongroom_enclave/sandbox/engine.py $(VENV)/.dev $(VENV)/.wheels
	$(BIN)/python -m tests.sandboxes
	@touch $@

# The OpenID Connect provider that single sign-on is tested against.
$(VENV)/.provider: tests/sso/provider/package-lock.json $(VENV)/.runtime
	mkdir -p $(VENV)/provider
	cp tests/sso/provider/package*.json $(VENV)/provider
	cd $(VENV)/provider && npm ci --silent --ignore-scripts --no-audit --no-fund
	@touch $@

# The Node example's packages.
$(VENV)/.node: examples/node/package-lock.json $(VENV)/.runtime
	mkdir -p $(VENV)/node
	cp examples/node/package*.json $(VENV)/node
	cd $(VENV)/node && npm ci --silent --ignore-scripts --no-audit --no-fund
	@touch $@

# The screening example's, from Hugging Face and checked by its hash.
$(VENV)/.model: examples/screening/fetch_model.py $(VENV)/.dev
	$(BIN)/python examples/screening/fetch_model.py $(VENV)/models
	@touch $@
