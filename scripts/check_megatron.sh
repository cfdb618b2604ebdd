#!/usr/bin/env bash
# Checks trainer.megatron against the real megatron-core, on CPU ranks. Arguments go to pytest.
#
# Megatron needs Python 3.12, so it gets an environment of its own. With micromamba that holds
# conda-forge's CPU build of torch; without, $PYTHON (default python3.12) and torch from pip.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${MEGATRON_VERSION:-0.21.0}
torch=2.13.0
environment=$PWD/.venv-megatron
stamp=$environment/installed-$version-$torch-$(cksum <pyproject.toml | cut -d' ' -f1)

if [[ ! -x $environment/bin/python ]]; then
    if [[ -z ${PYTHON:-} ]] && command -v micromamba >/dev/null; then
        micromamba create --yes --quiet --prefix "$environment" --channel conda-forge \
            python=3.12 "pytorch=$torch=cpu*" pip
    elif ! "${PYTHON:-python3.12}" -m venv "$environment"; then
        echo "megatron-core needs Python 3.12 or newer; set PYTHON to one, or install micromamba" >&2
        exit 1
    fi
fi

if [[ ! -f $stamp ]]; then
    # Megatron imports triton and yaml without declaring them.
    "$environment/bin/pip" install --quiet --editable . "torch==$torch" \
        "megatron-core==$version" triton pyyaml cloudpickle psutil pytest pytest-timeout
    touch "$stamp"
fi

export PYTHONWARNINGS=ignore  # each rank would list the GPU libraries that are missing
export TORCHDYNAMO_DISABLE=1  # its small fused functions would each be compiled with a C++ compiler
exec "$environment/bin/python" -m pytest --disable-warnings tests/megatron_adapter/check_real.py "$@"
