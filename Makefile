# Every target finds or installs libtorch first. Tests use the release profile too, because
# libtorch's C++ bindings take minutes to compile for each profile.

PYTHON ?= python3
PREFIX ?= $(HOME)/.local
BIN := $(or $(CARGO_TARGET_DIR),target)/release
SEEDS ?= 0..200
CARGO_FLAGS := --release --workspace --locked
LINT_ENV := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/gradhive/lint-$(shell cksum < scripts/lint-requirements.txt | cut -d' ' -f1)

.PHONY: build libtorch demo test lint chaos bench bench-recovery install

build: libtorch
	cargo build $(CARGO_FLAGS)

libtorch:
	@$(PYTHON) scripts/find_libtorch.py > /dev/null

demo: build
	"$(BIN)/gradhive" train examples/census.toml

test: build
	cargo test $(CARGO_FLAGS) --no-fail-fast

lint: libtorch
	@test -x "$(LINT_ENV)/bin/mypy" || { $(PYTHON) -m venv "$(LINT_ENV)" && \
		"$(LINT_ENV)/bin/pip" install --quiet -r scripts/lint-requirements.txt; }
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- -D warnings
	"$(LINT_ENV)/bin/ruff" format --check .
	"$(LINT_ENV)/bin/ruff" check .
	"$(LINT_ENV)/bin/mypy" scripts benches/compare.py benches/peers

chaos: build
	GRADHIVE_CHAOS_SEEDS=$(SEEDS) cargo test $(CARGO_FLAGS) --test system chaos -- --nocapture

bench-recovery: build
	"$$($(PYTHON) scripts/find_libtorch.py --python)" benches/peers/ctr_data.py --csv "$(BIN)/ctr.csv"
	"$(BIN)/bench-recovery" benches/ctr.toml "$(BIN)/ctr.csv"

bench: build
	"$$($(PYTHON) scripts/find_libtorch.py --python)" benches/compare.py "$(BIN)/gradhive"

install: build
	scripts/install.sh "$(BIN)" "$$($(PYTHON) scripts/find_libtorch.py)" "$(PREFIX)"
