# Each target does all its own set-up on Debian or Ubuntu. docs/install.md describes them.

APT_PACKAGES := g++ cmake ninja-build ccache python3-dev python3-venv nlohmann-json3-dev libzip-dev libcli11-dev libxxhash-dev libsleef-dev libprotozero-dev libgtest-dev

PYTHON ?= python3
JOBS ?= $(shell nproc)
TEST_JOBS ?= $(shell n=$(JOBS); echo $$((n < 12 ? n : 12)))
SANITIZE ?= base;program;network;convert;optimize;kernel;plan;cpu;runtime;generate;onnx;capi
SANITIZE_TESTS ?= composites control_flow core_families core_operators onnx reach
SANITIZE_SAMPLE ?= 60
CLANG ?= clang++-19
FUZZ_SECONDS ?= 600
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
BIN := $(CURDIR)/.venv/bin
PYTEST := $(BIN)/python -m pytest -q -n $(TEST_JOBS) --dist worksteal
CXX_FILES = $(shell find src tests examples -name '*.cpp' -o -name '*.h' -o -name '*.c' -o -name '*.cuh')

export PYTHONPATH := $(CURDIR)/python
# With one name for the compiler, and relative paths, ccache serves every build folder from the first.
export CXX := $(if $(filter default,$(origin CXX)),c++,$(CXX))
export CCACHE_BASEDIR := $(or $(shell ccache -k base_dir 2>/dev/null),$(CURDIR))
export CCACHE_SLOPPINESS := pch_defines,time_macros

.PHONY: opinfo operators sanitize fuzz demo serve test test-emulated test-qemu test-wheel bench build wheel wheel-manylinux lint tidy format setup setup-triton clean
.NOTPARALLEL:

demo: build
	$(BIN)/python examples/resnet50.py

serve: build setup-triton
	$(BIN)/python -m examples.serving.demo $(ARGS)

test: build setup-triton
	cmake --build build -j $(JOBS) --target kilnrt_tests kilnrt_release_tests
	build/kilnrt_tests --gtest_brief=1
	build/kilnrt_release_tests --gtest_brief=1
	KILNRT_CPU_ISA=baseline build/kilnrt_tests --gtest_brief=1 --gtest_filter='Cpu.*'
	KILNRT_CPU_ISA=avx2 build/kilnrt_tests --gtest_brief=1 --gtest_filter='Cpu.*'
	$(PYTEST) $(ARGS)

test-emulated: build
	$(PYTEST) --device cuda-emulated --sample 60 $(ARGS)

test-wheel: wheel
	$(PYTEST) -n 0 tests/wheel

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-qemu: build
	cmake --build build -j $(JOBS) --target kilnrt_tests kilnrt_release_tests
	bash cmake/qemu.sh

# The C++ tests under ASan and UBSan. The baseline instruction set is the instrumented one. The converters and
# the ONNX writer are tested from Python, by a copy of the package that has the instrumented library.
sanitize: setup
	cmake -S . -B build-sanitize -G Ninja -DKILNRT_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python \
	    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DKILNRT_SANITIZE='$(SANITIZE)'
	cmake --build build-sanitize -j $(JOBS) --target kilnrt kilnrt_tests
	KILNRT_CPU_ISA=baseline build-sanitize/kilnrt_tests --gtest_brief=1
	rm -rf build-sanitize/python && cp -r python build-sanitize && mkdir -p build-sanitize/python/kilnrt/lib
	ln -sfn ../../../libkilnrt.so build-sanitize/python/kilnrt/lib/libkilnrt.so
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) libstdc++.so.6" ASAN_OPTIONS=detect_leaks=0 \
	    KILNRT_CPU_ISA=baseline PYTHONPATH= $(PYTEST) -o 'pythonpath=build-sanitize/python .' --capture=sys \
	    --device cpu --sample $(SANITIZE_SAMPLE) $(SANITIZE_TESTS:%=tests/python/test_%.py)

# Needs Clang 19 or later with libFuzzer. What it has learnt stays in build-fuzz/corpus.
fuzz: build
	$(BIN)/python tests/fuzz/seeds.py build-fuzz/corpus
	cmake -S tests/fuzz -B build-fuzz -G Ninja -DCMAKE_CXX_COMPILER=$(CLANG)
	cmake --build build-fuzz -j $(JOBS)
	cd build-fuzz && ls corpus | xargs -P $(JOBS) -I % env ./% corpus/% -max_total_time=$(FUZZ_SECONDS) -timeout=20

opinfo: build
	$(BIN)/python tests/python/opinfo.py --jobs $(JOBS) $(ARGS)

operators: build
	$(BIN)/python tests/python/operator_table.py --write

bench: build
	$(BIN)/python -m bench $(ARGS)

build: build/build.ninja
	cmake --build build -j $(JOBS) --target kilnrt kilnrt_cli
	mkdir -p python/kilnrt/lib
	ln -sfn ../../../build/libkilnrt.so python/kilnrt/lib/libkilnrt.so

wheel: setup
	rm -rf dist
	$(BIN)/python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist . \
	    -Cbuild-dir=build-wheel -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache

wheel-manylinux: setup
	bash cmake/manylinux.sh

lint: setup
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy
	$(MAKE) tidy

tidy: build
	cmake --build build -j $(JOBS) --target kilnrt_tests kilnrt_release_tests
	$(MAKE) -s -k -j $(JOBS) -f cmake/tidy.mk BIN=$(BIN)

format: setup
	$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

clean:
	rm -rf build build-* dist python/kilnrt/lib

setup: build/python.stamp

setup-triton: .venv-triton/bin/tritonserver

build/build.ninja: | build/python.stamp
	cmake -S . -B build -G Ninja -DKILNRT_TESTS=ON -DPython_EXECUTABLE=$(BIN)/python \
	    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache

build/python.stamp: requirements-dev.txt .venv/bin/pip
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	touch $@

# Triton Inference Server, with a Python of its own that has NumPy, this checkout and no torch. The wheel's
# other requirements are for its Python API. Its Python back end lacks only the stub for this version of Python.
.venv-triton/bin/tritonserver: | .venv/bin/pip
	$(BIN)/python -m venv --without-pip .venv-triton
	$(BIN)/python -m pip --python .venv-triton/bin/python install --quiet --no-compile --no-deps \
	    nvidia-pytriton==0.7.0 numpy
	cd .venv-triton && version=$$(bin/python -c 'import sysconfig; print(sysconfig.get_python_version())') && \
	    echo ../../../../python > lib/python$$version/site-packages/kilnrt.pth && \
	    server=lib/python$$version/site-packages/pytriton/tritonserver && \
	    cp $$server/python_backend_stubs/$$version/* $$server/backends/python && \
	    ln -sf ../$$server/bin/tritonserver bin

.venv/bin/pip: | build/apt.stamp
	$(PYTHON) -m venv .venv

# A machine without dpkg is left to have the same libraries by other means.
build/apt.stamp: Makefile
	if command -v dpkg >/dev/null && ! dpkg -s $(APT_PACKAGES) >/dev/null 2>&1; then \
	    $(SUDO) apt-get -o Acquire::Retries=3 update; \
	    $(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get -o Acquire::Retries=3 install -y \
	        --no-install-recommends $(APT_PACKAGES); \
	fi
	mkdir -p build
	touch $@
