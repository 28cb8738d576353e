# A thin front for CMake. Each target first installs what it needs and this machine lacks.
BUILD ?= build
VENV ?= .venv
VLLM_VENV ?= .venv-vllm
OLDEST_VENV ?= .venv-oldest
PREFIX ?= /usr/local
PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
FUZZ_SECONDS ?= 300
export PYTHON

BIN := $(abspath $(VENV))/bin
# How the library finds an NVRTC that pip installed.
IN_VENV := VIRTUAL_ENV='$(abspath $(VENV))' PATH='$(BIN)':"$$PATH"
# uv is several times faster, but does not read pip's settings, such as a mirror.
install_in = '$(BIN)/uv' pip install --quiet --python '$(1)/bin/python' \
                 --reinstall-package nibblemm $(2) || \
             '$(1)/bin/pip' install --quiet --no-compile $(2)
pip_install = $(call install_in,$(abspath $(VENV)),$(1))
# Many tests start a Python, and each would compile torch's sources anew.
KEEP_BYTECODE := PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX='$(abspath $(VENV))/bytecode'
WITH_EXTRAS := .[test,lint]
OLDEST = $(shell sed -nE 's/^ +"(torch|transformers)>=(.*)",/\1==\2/p' pyproject.toml)
COMPILE := MAKEFLAGS=-s cmake --build $(BUILD) --parallel $(JOBS)
C_SOURCES = $(shell find include src tests examples python bench -name fixtures -prune -o \
                         \( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' \) -print)
CHECKS := $(filter test% lint% format build-tests $(VENV)/%,$(MAKECMDGOALS))
# pytest is one long process, so under `make -j` the other suites leave it a core.
BEHIND := nice

# The checks build the library three times over: here, for the venv, and as a user's pip would. With
# the same flags and a build folder as deep, the last two find their objects in a cache.
ifneq ($(CHECKS),)
export CMAKE_C_COMPILER_LAUNCHER ?= $(abspath tools/cached-cc)
export CCACHE_DIR ?= $(abspath $(BUILD))/ccache
export CMAKE_ARGS ?= $(CMAKE_FLAGS)
export CC
export SKBUILD_BUILD_DIR ?= build-wheel
endif

.PHONY: all set-up configure run build-tests test test-c test-python test-arm test-sanitizers \
        test-oldest test-vllm test-large test-architectures test-compute-sanitizer fuzz lint \
        lint-quick lint-c lint-python format install clean

all: configure
	$(COMPILE) --target nibblemm nibblemm_command example_linear example_layer

set-up:
	@tools/set-up build
	@$(if $(CHECKS),tools/set-up test)
	@$(if $(filter lint% format,$(CHECKS)),tools/set-up lint)

configure: set-up
	cmake -S . -B $(BUILD) --log-level=WARNING $(CMAKE_FLAGS)

run: all
	@tools/set-up run
	$(BUILD)/nibblemm bench

test: test-c test-python

build-tests: all
	$(COMPILE)

test-c: build-tests $(VENV)/.made
	@case $$($(IN_VENV) $(BUILD)/nibblemm info | grep '^NVRTC *not usable') in \
	    *-cu12*) $(call pip_install,nvidia-cuda-nvrtc-cu12) ;; \
	    ?*) $(call pip_install,'nvidia-cuda-nvrtc==13.0.*') ;; \
	esac
	cd $(BUILD) && $(IN_VENV) $(BEHIND) ctest --parallel $(JOBS) --output-on-failure --no-tests=error -LE large

test-sanitizers:
	$(BEHIND) tests/sanitize.sh $(BUILD) $(JOBS)

fuzz:
	tests/sanitize.sh $(BUILD) $(JOBS) $(FUZZ_SECONDS)

test-large: build-tests
	cd $(BUILD) && $(IN_VENV) ctest --output-on-failure --no-tests=error -L large

test-compute-sanitizer: all
	$(IN_VENV) tests/compute_sanitizer.sh $(BUILD)/nibblemm $(BUILD)/compute-sanitizer $(JOBS)

test-python: $(VENV)/.package
	$(IN_VENV) $(KEEP_BYTECODE) NIBBLEMM_BUILD='$(abspath $(BUILD))' pytest tests/python

test-oldest: $(OLDEST_VENV)/.package
	$(KEEP_BYTECODE) NIBBLEMM_BUILD='$(abspath $(BUILD))' $(OLDEST_VENV)/bin/pytest tests/python

test-architectures: $(VENV)/.package
	$(IN_VENV) $(KEEP_BYTECODE) pytest tests/python/test_architectures.py --all-architectures

test-vllm: $(VLLM_VENV)/.package
	$(KEEP_BYTECODE) $(VLLM_VENV)/bin/pytest tests/vllm $(if $(SHORT),-m 'not long')

test-arm:
	$(BEHIND) tests/neon.sh $(BUILD)/arm

lint: lint-quick lint-c lint-python

lint-quick: $(VENV)/.made
	tools/check-includes
	$(IN_VENV) python tools/check_imports.py
	@echo clang-format
	@clang-format --dry-run --Werror $(C_SOURCES)
	$(IN_VENV) ruff check .
	$(IN_VENV) ruff format --check .

lint-c: configure
	$(BEHIND) tools/tidy $(BUILD) $(JOBS)

lint-python: $(VENV)/.package
	$(IN_VENV) mypy

format: $(VENV)/.made
	@clang-format -i $(C_SOURCES)
	$(IN_VENV) ruff format .

install: all
	cmake --install $(BUILD) --prefix '$(PREFIX)'

clean:
	rm -rf $(BUILD) build-wheel build-wheel-oldest $(VENV) $(OLDEST_VENV) $(VLLM_VENV)

$(VENV)/.made: | set-up
	$(PYTHON) -m venv $(VENV)
	'$(BIN)/pip' install --quiet uv ruff
	@touch $@

$(VENV)/.package: $(VENV)/.made pyproject.toml CMakeLists.txt \
                  $(shell find include src python -type f ! -name '*.pyc') | all
	$(call pip_install,'$(WITH_EXTRAS)')
	@touch $@

# It has a build folder of its own, since vLLM's environment may be building the package too.
$(OLDEST_VENV)/.package: $(VENV)/.package
	$(PYTHON) -m venv $(OLDEST_VENV)
	export SKBUILD_BUILD_DIR=build-wheel-oldest; $(call install_in,$(OLDEST_VENV),'.[test]' $(OLDEST))
	@touch $@

# vLLM pins its own torch, so it gets an environment of its own.
$(VLLM_VENV)/.made: tests/vllm/requirements.py | $(VENV)/.made
	$(PYTHON) -m venv $(VLLM_VENV)
	$(call install_in,$(VLLM_VENV),--no-deps vllm==0.36.0)
	$(VLLM_VENV)/bin/python $< >$(VLLM_VENV)/requirements.txt
	$(call install_in,$(VLLM_VENV),-r $(VLLM_VENV)/requirements.txt)
	@touch $@

$(VLLM_VENV)/.package: $(VLLM_VENV)/.made $(VENV)/.package
	$(call install_in,$(VLLM_VENV),--no-deps .)
	@touch $@
