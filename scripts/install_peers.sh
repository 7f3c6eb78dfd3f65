#!/bin/sh
# Installs OpenVINO GenAI, PyTorch, TransformerLens and the clients of docs/clients.md into an environment of their own,
# where the benchmarks and the exhaustive tests look for them.
set -eu
cd "$(dirname "$0")/.."
environment=$(.venv/bin/python -c 'from benchmarks.peers.folders import ENVIRONMENT; print(ENVIRONMENT)')

"$environment/bin/python" -m pip --version >/dev/null 2>&1 || .venv/bin/python -m venv --clear "$environment"
# With pip, not uv: PIP_FIND_LINKS or PIP_EXTRA_INDEX_URL can then supply PyTorch's small build for CPUs.
"$environment/bin/python" -m pip install --no-compile \
    --requirement benchmarks/peers/requirements.in --constraint benchmarks/peers/constraints.txt
# No text model needs torchvision, which fails to import beside that build. OpenVINO runs without its telemetry.
"$environment/bin/python" -m pip uninstall --yes torchvision openvino-telemetry
