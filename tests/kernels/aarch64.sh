#!/usr/bin/env bash
# Checks every worker against its reference on an emulated 64-bit ARM. It needs Debian or Ubuntu with qemu-user.
# The emulated Python and its packages go into the folder that is named, and nothing is installed on the system.
set -euo pipefail
folder=$(realpath -m "$1")
command -v qemu-aarch64 >/dev/null || { echo "qemu-aarch64 is missing: apt-get install qemu-user" >&2; exit 1; }

if [ ! -x "$folder/root/usr/bin/python3" ]; then
    mkdir -p "$folder"/{lists,debs}/partial
    apt=(apt-get -qq -oAPT::Architecture=arm64 -oAPT::Architectures=arm64 -oDir::State::status=/dev/null)
    apt+=(-oDir::State::Lists="$folder/lists" -oDir::Cache="$folder" -oDir::Cache::Archives="$folder/debs")
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends python3 libstdc++6 libgomp1
    for package in "$folder"/debs/*.deb; do dpkg -x "$package" "$folder/root"; done
fi
python=(qemu-aarch64 -cpu neoverse-n1 -L "$folder/root" "$folder/root/usr/bin/python3")

if [ ! -e "$folder/ready" ]; then
    version=$("${python[@]}" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
    pip=("$PYTHON" -m pip install -q --upgrade --target "$folder/site" --only-binary=:all: --python-version "$version")
    for glibc in 17 24 26 27 28; do pip+=(--platform "manylinux_2_${glibc}_aarch64"); done
    pip+=(--platform manylinux2014_aarch64)
    # PyPI's later builds of torch for ARM need CUDA's libraries.
    "${pip[@]}" --no-deps torch==2.10.0 accelerate peft
    "${pip[@]}" -c constraints.txt transformers numba pytest psutil sympy networkx jinja2
    touch "$folder/ready"
fi
NUMBA_CACHE_DIR="$folder/numba" PYTHONPATH="$folder/site" "${python[@]}" -m tests.kernels.elsewhere emulated
