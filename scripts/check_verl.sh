#!/usr/bin/env bash
# Checks dyncp.verl against the real verl, on CPU ranks. Arguments go to pytest.
#
# The jobs under Ray take most of the time, and need Linux's `unshare` and `ip`. To leave them out,
# pass `-k "not main_ppo"`.
#
# verl needs an older transformers than the development environment has, so it gets an environment
# of its own: $ENVIRONMENT, by default .venv-verl. That is also where our floor is tested.
set -euo pipefail
cd "$(dirname "$0")/.."

version=${VERL_VERSION:-0.9.1}
torch=2.13.0
transformers=5.9.0
environment=${ENVIRONMENT:-$PWD/.venv-verl}
stamp=$environment/installed-$version-$(cat pyproject.toml scripts/check_verl.sh | cksum | cut -d' ' -f1)

[[ -x $environment/bin/python ]] || "${PYTHON:-python3}" -m venv "$environment"

if [[ ! -f $stamp ]]; then
    "$environment/bin/pip" install --quiet "torch==$torch"
    # verl imports these without requiring them. Its extra `verl-core` would add video codecs too.
    imported=(fastapi pillow uvicorn cachetools TransferQueue)
    "$environment/bin/pip" install --quiet --editable ".[hf]" "torch==$torch" "verl==$version" \
        "transformers==$transformers" "${imported[@]}" cloudpickle pytest pytest-timeout
    touch "$stamp"
fi

export PYTHONWARNINGS=ignore
exec "$environment/bin/python" -m pytest --disable-warnings \
    tests/verl_plugin/check_real.py tests/huggingface/test_readings.py \
    tests/verl_plugin/check_main_ppo.py "$@"
