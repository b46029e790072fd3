#!/usr/bin/env bash
# Runs the C++ tests on an emulated aarch64, and on an x86-64 without AVX. `make test-qemu` runs it, on Debian 12.
set -euo pipefail
work=$PWD/build-aarch64
libraries=$work/root/usr/lib/aarch64-linux-gnu

# The libraries are unpacked here, since installing a second architecture would upgrade the system's own.
if [ ! -d "$work/root" ]; then
  mkdir -p "$work/lists/partial"
  apt=(apt-get -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::Lists="$work/lists" -oDir::Cache="$work")
  "${apt[@]}" update
  (cd "$work" && "${apt[@]}" download libgtest-dev libsleef-dev libsleef3 libzip-dev libzip4 libbz2-1.0 libssl3 zlib1g)
  for package in "$work"/*.deb; do dpkg -x "$package" "$work/root"; done
fi

search=$libraries:$work/root/lib/aarch64-linux-gnu
cmake -S . -B "$work/build" -G Ninja -DKILNRT_TESTS=ON -DPython_EXECUTABLE="$PWD/.venv/bin/python" \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_PREFIX_PATH="$work/root/usr" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache \
  -DCMAKE_CXX_FLAGS="-isystem $work/root/usr/include/aarch64-linux-gnu" \
  -DCMAKE_EXE_LINKER_FLAGS="-L$libraries -Wl,-rpath-link,$search" -DCMAKE_SHARED_LINKER_FLAGS="-L$libraries"
cmake --build "$work/build" -j "$(nproc)"

# NVRTC is the host's, and qemu 7.2 aborts when the child of a process with threads starts one.
options=(--gtest_brief=1 --gtest_filter='-Cuda*:Threads.AChildGetsHelpers*')
for tests in kilnrt_tests kilnrt_release_tests; do
  qemu-aarch64 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$search" "$work/build/$tests" "${options[@]}"
  qemu-x86_64 -cpu qemu64 "build/$tests" "${options[@]}"
done
