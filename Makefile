# Each target sets up what it needs in .venv, with uv if that is installed and with pip if not.
BIN := .venv/bin
# The tests start hundreds of processes, each of which would compile our source if no bytecode could be kept.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --dist loadgroup --no-loadscope-reorder -p tests.support.groups
NPM := PATH="$(CURDIR)/$(BIN):$$PATH" npm --prefix widgets
FRONT_END := $(wildcard widgets/*.json widgets/build.mjs $(patsubst %,widgets/%/*,chat inspector shared sidebar))
# Installing also builds the front end.
SETUP := pyproject.toml constraints.txt scripts/install.sh $(FRONT_END)

.PHONY: lab widgets test test-slow test-exhaustive check check-python widget-tools check-widgets format bench peers screenshots faults soak notebooks pins clean

lab: .venv/lab.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab --allow-root \
		--LabApp.default_url=/lab/tree/notebooks/quickstart.ipynb $(ARGS)

widgets:
	sh scripts/install.sh lab

test: .venv/dev.stamp
	$(PYTEST) -n 2 -m "not slow and not exhaustive" $(ARGS)

# Many of these wait on pages, hosts and time-outs, so three files keep two cores busy.
test-slow: .venv/engines.stamp
	$(PYTEST) -n 3 -m "slow and not exhaustive" $(ARGS)

test-exhaustive: .venv/reference.stamp
	sh scripts/install_peers.sh
	$(PYTEST) -n 2 -m exhaustive $(ARGS)

check: .venv/dev.stamp
	$(MAKE) -j 2 check-python check-widgets

check-python:
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# A build installs only the packages that it needs, and leaves out the linters and types.
# Saving would touch the lock file, and so cause another build.
widget-tools: .venv/dev.stamp
	$(NPM) install --include=dev --no-save

check-widgets: widget-tools
	$(NPM) run check

format: .venv/dev.stamp widget-tools
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(NPM) run format

bench: .venv/dev.stamp
	$(BIN)/python -m benchmarks $(ARGS)

# A published build of llama.cpp is not tuned for this processor, and would be an unfair peer.
peers: .venv/dev.stamp
	CMAKE_ARGS="-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF" \
		PIP_NO_BINARY=llama-cpp-python UV_NO_BINARY_PACKAGE=llama-cpp-python sh scripts/install.sh lab,dev,peers
	touch .venv/dev.stamp .venv/lab.stamp
	sh scripts/install_peers.sh

screenshots: .venv/dev.stamp
	$(BIN)/python -m scripts.screenshots

faults: .venv/dev.stamp
	$(BIN)/python -m tests.campaign $(ARGS)

soak: .venv/dev.stamp
	$(BIN)/python -m tests.soak $(ARGS)

notebooks: .venv/dev.stamp
	$(BIN)/python -m tests.research $(ARGS)

pins:
	uv pip compile --universal --python-version 3.11 --all-extras --no-header --no-annotate \
		--quiet pyproject.toml --output-file constraints.txt $(ARGS)
	uv pip compile --python-version 3.11 --no-header --no-annotate \
		--quiet benchmarks/peers/requirements.in --output-file benchmarks/peers/constraints.txt $(ARGS)

clean:
	rm -rf .venv .ci/uv dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	rm -rf exo_jupyter/static widgets/dist widgets/node_modules

.venv/lab.stamp: $(SETUP)
	sh scripts/install.sh lab
	touch $@

.venv/reference.stamp: $(SETUP)
	sh scripts/install.sh lab,dev,torch,tinygrad,reference
	touch $@ .venv/engines.stamp .venv/dev.stamp .venv/lab.stamp

.venv/engines.stamp: $(SETUP)
	sh scripts/install.sh lab,dev,torch,tinygrad
	touch $@ .venv/dev.stamp .venv/lab.stamp

.venv/dev.stamp: $(SETUP)
	sh scripts/install.sh lab,dev
	touch $@ .venv/lab.stamp
