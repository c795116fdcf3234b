#!/usr/bin/env bash
# Cross-compiles kmq on x86-64 Linux, and tests it on another system's own Python.
# Usage: tests/cross.sh windows|arm PYTHON [PYTEST ARGUMENTS], where PYTHON has Cython and setuptools.
set -euo pipefail
cd "$(dirname "$0")/.."
system=$1 python=$2
shift 2
root=$PWD/build/$system
prefix=$root/python

require_program() {
    command -v "$1" >/dev/null || { echo "$1 is missing: install $2" >&2; exit 1; }
}

# Arguments: the conda platform, the site-packages directory, and the --platform options for pip.
install_python() {
    require_program micromamba "it as https://mamba.readthedocs.io describes"
    [ "$root/ready" -nt pyproject.toml ] && return
    rm -rf "$root"
    micromamba create -q -y -p "$prefix" -c conda-forge --platform "$1" python=3.11
    # shellcheck disable=SC2046
    "$python" -m pip install -qq --only-binary :all: --python-version 3.11 \
        --target "$2" "${@:3}" pytest pytest-xdist colorama pyyaml scipy matplotlib \
        $("$python" -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])')
    touch "$root/ready"
}

# Arguments: the compiler, the directory of Python.h, the site-packages directory, and build_ext options.
install_kmq() {
    CC=$1 LDSHARED="$1 -shared" CFLAGS="-I$2 -DNDEBUG" "$python" setup.py -q \
        build --build-lib "$root/site" --build-temp "$root/objects" build_ext "${@:4}"
    rm -rf "$3/kmq"
    cp -R "$root/site/kmq" "$3"
}

case $system in
windows)
    require_program wine "Debian's wine and wine64"
    require_program x86_64-w64-mingw32-gcc "Debian's gcc-mingw-w64-x86-64"
    packages=$prefix/Lib/site-packages
    install_python win-64 "$packages" --platform win_amd64
    install_kmq "x86_64-w64-mingw32-gcc -DMS_WIN64 -static-libgcc" \
        "$prefix/include" "$packages" --libraries python3 --library-dirs "$prefix/libs"
    find "$packages/kmq" -name '*.abi3.so' | while read -r file; do
        mv "$file" "${file%.abi3.so}.pyd"
    done
    export WINEPREFIX=$root/wine WINEDEBUG=-all WINEPATH=Z:$prefix/Library/bin LC_ALL=C.UTF-8
    # By default Wine reports Windows 7, on which Python's process pools hang.
    WINEDLLOVERRIDES='mscoree,mshtml=' wine winecfg -v win10
    # numpy needs Microsoft's own C runtime, which comes with Python, instead of Wine's.
    export WINEDLLOVERRIDES=ucrtbase=n
    run=(wine "$prefix/python.exe")
    tests=()
    ;;
arm)
    require_program qemu-aarch64 "Debian's qemu-user"
    require_program aarch64-linux-gnu-gcc "Debian's gcc-aarch64-linux-gnu and libc6-dev-arm64-cross"
    packages=$prefix/lib/python3.11/site-packages
    install_python linux-aarch64 "$packages" \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
    export _PYTHON_HOST_PLATFORM=linux-aarch64 # so that setup.py builds nothing for AVX2
    install_kmq aarch64-linux-gnu-gcc "$prefix/include/python3.11" "$packages"
    unset _PYTHON_HOST_PLATFORM
    # This script becomes sys.executable, so the subprocesses that tests start are emulated too.
    run=("$prefix/bin/emulated-python")
    cat >"${run[0]}" <<SCRIPT
#!/bin/sh
exec qemu-aarch64 -L /usr/aarch64-linux-gnu -0 "\$0" "$prefix/bin/python" "\$@"
SCRIPT
    chmod +x "${run[0]}"
    # Emulation is about twenty times slower, so only the tests marked `platform` run.
    tests=(-m platform)
    ;;
esac

# The tests run in a copy, since Python would import the checkout's own kmq from the working directory.
rm -rf "$root/copy"
mkdir "$root/copy"
cp -R tests examples sample_images pyproject.toml .pre-commit-hooks.yaml "$root/copy"
cd "$root/copy"
"${run[@]}" -m pytest --numprocesses auto --dist worksteal "${tests[@]}" "$@" \
    </dev/null 2>&1 | cat # Wine's console would redraw each line
