PYTHON ?= python3
BIN := .venv/bin
# Pass flags through, as in: make bench ARGS="--model Qwen/Qwen3-8B"
ARGS ?=
# The manual's theme gets no fixes after May 2027. It is pinned, so its notice of that is silenced.
MKDOCS := NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs

.PHONY: demo test test-engines test-platforms lint docs bench soak install

demo: install
	$(BIN)/python -m beam_vllm.examples.text_completion --output out.txt $(ARGS)
	@cat out.txt

# Compiled first, or with PYTHONDONTWRITEBYTECODE each of the tests' processes would do it anew.
test: install
	@$(BIN)/python -m compileall -q beam_vllm benchmarks tests
	$(BIN)/python -m pytest --numprocesses 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

test-engines: install
	bash scripts/test-engines.sh $(ARGS)

test-platforms: install
	bash scripts/test-platforms.sh $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/hadolint Dockerfile flex_template/Dockerfile
	$(MKDOCS) build

docs: install
	$(BIN)/python scripts/write_settings.py
	$(MKDOCS) build

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

install:
	@PYTHON=$(PYTHON) bash scripts/install.sh
