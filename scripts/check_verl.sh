#!/usr/bin/env bash
# Checks dyncp.verl against the real verl, on CPU ranks. Arguments go to pytest.
#
# verl needs an older transformers than the development environment has, so it gets an environment
# of its own: $ENVIRONMENT, by default .venv-verl. That is also where our floor is tested.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${VERL_VERSION:-0.9.1}
torch=2.13.0
transformers=5.9.0
environment=${ENVIRONMENT:-$PWD/.venv-verl}
stamp=$environment/installed-$version-$torch-$transformers-$(cksum <pyproject.toml | cut -d' ' -f1)

[[ -x $environment/bin/python ]] || "${PYTHON:-python3}" -m venv "$environment"

if [[ ! -f $stamp ]]; then
    "$environment/bin/pip" install --quiet "torch==$torch"
    # verl imports fastapi, pillow and uvicorn without declaring them.
    "$environment/bin/pip" install --quiet --editable ".[hf]" "torch==$torch" "verl==$version" \
        "transformers==$transformers" fastapi pillow uvicorn cloudpickle pytest pytest-timeout
    touch "$stamp"
fi

export PYTHONWARNINGS=ignore
exec "$environment/bin/python" -m pytest --disable-warnings \
    tests/verl_plugin/check_real.py tests/huggingface/test_readings.py "$@"
