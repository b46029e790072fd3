#!/usr/bin/env bash
# Builds a manylinux_2_28 wheel into dist/, with conda-forge's compiler for glibc 2.28. `make wheel-manylinux` runs it.
set -euo pipefail
work=$PWD/build-manylinux
prefix=$work/prefix
python=$PWD/.venv/bin/python

if ! command -v micromamba >/dev/null; then
  echo "This needs micromamba: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html" >&2
  exit 1
fi
[ -d "$prefix" ] || micromamba create --yes --quiet --prefix "$prefix" --root-prefix "$work/mamba" -c conda-forge \
  gxx_linux-64=13 sysroot_linux-64=2.28 patchelf=0.17.2 \
  cli11=2.4.2 libzip=1.11.2 nlohmann_json=3.11.3 sleef=3.6.1 xxhash=0.8.2
# conda-forge lacks protozero, which is headers alone.
ln -sfn /usr/include/protozero "$prefix/include/protozero"

# The wheel holds libzip's own dependencies too.
mkdir -p "$work/licenses"
cp /usr/share/doc/libprotozero-dev/copyright "$work/licenses/protozero.txt"
for package in bzip2 cli11 libzip nlohmann_json openssl sleef xxhash; do
  find "$work/mamba/pkgs" -path "*/$package-*/info/licenses/*" -type f -exec cat {} + >"$work/licenses/$package.txt"
done

# The systems with glibc 2.28 have a C++ library that is too old for C++20.
rm -rf "$work/plain"
CXX=$prefix/bin/x86_64-conda-linux-gnu-g++ CXXFLAGS="-isystem $prefix/include" \
  LDFLAGS="-static-libstdc++ -Wl,--gc-sections -L$prefix/lib -Wl,-rpath-link,$prefix/lib" CMAKE_PREFIX_PATH=$prefix \
  "$python" -m pip wheel --no-build-isolation --no-deps --wheel-dir "$work/plain" . \
  -Cbuild-dir="$work/build" -Ccmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache \
  -Ccmake.define.KILNRT_LICENSES="$work/licenses"

rm -rf dist
PATH=$prefix/bin:$PATH LD_LIBRARY_PATH=$prefix/lib "$python" -m auditwheel repair --wheel-dir dist \
  --plat manylinux_2_28_x86_64 --only-plat --lib-sdir /lib --exclude libkilnrt.so.0 "$work"/plain/*.whl
