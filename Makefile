PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install -qq
KERNELS := $(shell grep -rlx --include='*.py' 'import cython' kmq; find kmq -name '*.pxd')
PYTEST := -m pytest --numprocesses auto --dist worksteal
OLDEST := build/oldest
FUZZ_SECONDS ?= 600
TRAPS := bounds,shift-exponent,integer-divide-by-zero
SANITIZED = PYTHONPATH=build/fuzz/site PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(BIN)/python -c 'import atheris; print(atheris.path())')/asan_with_fuzzer.so" \
	$(BIN)/python

# The tests start the command a thousand times, so bytecode must be cached.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest test-windows test-arm lint bench examples figures fuzz clean

demo: $(VENV)/built
	@mkdir -p build/demo
	$(BIN)/kmq compress sample_images/cat.png -o build/demo/cat.kmq --force
	$(BIN)/kmq decompress build/demo/cat.kmq -o build/demo/cat.png --force

test: $(VENV)/built $(VENV)/group-test
	$(BIN)/python $(PYTEST) $(ARGS)

# The same tests, on the lowest version of each dependency that pyproject.toml allows.
test-oldest: $(VENV)/group-oldest
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(OLDEST)
	$(BIN)/uv pip install -q --python $(OLDEST) --resolution lowest-direct --editable '.[plot,video]'
	$(BIN)/uv pip install -q --python $(OLDEST) --group test
	$(OLDEST)/bin/python $(PYTEST) $(ARGS)

# The tests on Windows' Python under Wine, and on 64-bit Arm under qemu.
test-windows test-arm: test-%: $(VENV)/group-build
	tests/cross.sh $* $(BIN)/python $(ARGS)

lint: $(VENV)/built $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict kmq
	$(BIN)/lint-imports --no-cache --no-logo

# make bench IMAGES=some/directory ARGS='--parts size speed'
bench: $(VENV)/built $(VENV)/group-bench
	$(BIN)/python -m compileall -q kmq
	$(BIN)/python benchmarks/run.py $(IMAGES) $(ARGS)

examples: $(VENV)/built $(VENV)/group-examples
	@mkdir -p build/examples
	for name in kmeans_points pca_points eigenfaces; do \
		$(BIN)/python examples/$$name.py -o build/examples/$$name.png || exit; \
	done

figures: examples $(VENV)/group-bench
	$(BIN)/python benchmarks/figures.py
	$(BIN)/python benchmarks/displays.py

# Needs clang. Builds a copy with sanitizers, and runs it on random images and then corrupt files.
fuzz: $(VENV)/built $(VENV)/group-test $(VENV)/group-fuzz
	rm -rf build/fuzz/source build/fuzz/site
	mkdir -p build/fuzz/source build/fuzz/corpus
	cp -R kmq pyproject.toml setup.py README.md build/fuzz/source
	find build/fuzz/source -name '*.so' -delete
	CC=clang LDSHARED='clang -shared' \
	CFLAGS='-O1 -g -fwrapv -fsanitize=address,fuzzer-no-link,$(TRAPS) -fsanitize-trap=$(TRAPS)' \
		$(PIP) --no-deps --target build/fuzz/site build/fuzz/source
	$(SANITIZED) tests/fuzz_kernels.py $(FUZZ_SECONDS)
	$(SANITIZED) tests/fuzz_decoder.py build/fuzz/corpus \
		-max_total_time=$(FUZZ_SECONDS) -timeout=20 -artifact_prefix=build/fuzz/

clean:
	rm -rf $(VENV) build dist kmq.egg-info
	find kmq -name '*.so' -delete

$(VENV)/ready:
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	@touch $@

# A compiled kernel shadows its source, so all are deleted after an edit or a move. The build
# copies them back from build/kernels, and recompiles only the outdated ones.
$(VENV)/built: $(VENV)/group-build setup.py $(KERNELS)
	$(if $(filter setup.py,$?),rm -rf build/c build/kernels)
	find kmq -name '*.so' -delete
	$(PIP) --no-build-isolation --editable .
	@touch $@

.PRECIOUS: $(VENV)/group-%
$(VENV)/group-%: $(VENV)/ready pyproject.toml
	$(PIP) --group $*
	@touch $@
