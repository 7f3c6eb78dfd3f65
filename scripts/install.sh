#!/bin/sh
# Installs the checkout into .venv with the extras in $1, at the pinned versions. PYTHON chooses the interpreter.
set -eu
cd "$(dirname "$0")/.."

find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
        if "$candidate" -c 'import sys; print(sys.executable) if sys.version_info >= (3, 11) else sys.exit(1)' 2>/dev/null; then
            return
        fi
    done
    echo "exo-jupyter needs Python 3.11 or newer. Install one, or name it: make PYTHON=/path/to/python" >&2
    return 1
}

if ! .venv/bin/python -c '' 2>/dev/null; then
    python=$(find_python)
    # Debian's Python cannot put pip into an environment unless python3-venv is installed.
    "$python" -m venv --clear .venv >/dev/null 2>&1 || "$python" -m venv --clear --without-pip .venv
fi

# PyTorch's usual build for Linux brings 3 GB of CUDA. pip's settings may offer one for the CPU, and uv
# does not read them.
if [ "$1" != "${1#*torch}" ] && python=$(find_python) && "$python" -m pip --version >/dev/null 2>&1; then
    "$python" -m pip --python .venv/bin/python install --quiet --no-compile --constraint constraints.txt torch
fi

set -- --constraint constraints.txt --editable ".[$1]"
if command -v uv >/dev/null 2>&1; then
    # Unless told to reinstall, uv would miss a change to the front end.
    uv pip install --python .venv/bin/python --reinstall-package exo-jupyter "$@"
elif .venv/bin/python -m pip --version >/dev/null 2>&1; then
    .venv/bin/python -m pip install --no-compile "$@"
elif python=$(find_python) && "$python" -m pip --version >/dev/null 2>&1; then
    "$python" -m pip --python .venv/bin/python install --no-compile "$@"
else
    echo "This Python has neither pip nor ensurepip. On Debian and Ubuntu: apt install python3-venv, then make clean" >&2
    exit 1
fi

# Without bytecode, every rank would compile its imports. pip would use one core, and spend most of its time on
# code that is never imported, such as the packages' tests, and on collections of which one module is wanted.
unused='/tests?/|/mypyc?/|/numba/cuda/|/playwright/async_api/|/setuptools/|/pkg_resources/'
unused="$unused|/transformers/models/(?!auto/)\w+/|/openai/resources/|/pygments/lexers/(?!_|python)"
unused="$unused|/torch/|/torchgen/|/sympy/|/networkx/|/tinygrad/" # most of these is never imported either
.venv/bin/python -W ignore -m compileall -qq -j 0 -x "$unused" .venv/lib || true # some files are only templates
