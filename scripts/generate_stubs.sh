#!/usr/bin/env bash
# Regenerates scheduler_service/wire/v1/ from protos/. With --check, only compares.
#
# Stubs import only on a protobuf at least as new as their generator's, so the generator is an
# old one, in an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

version=1.62.3
environment=.venv-stubs
package=scheduler_service/wire/v1

if [[ $# -gt 1 || ${1:---check} != --check ]]; then
    echo "usage: $0 [--check]" >&2
    exit 2
fi

if [[ ! -f $environment/installed-$version ]]; then
    "${PYTHON:-python3}" -m venv "$environment"
    "$environment/bin/pip" install --quiet --only-binary :all: \
        "grpcio-tools==$version" "setuptools<80" || {
        echo "grpcio-tools $version has wheels up to Python 3.12; set PYTHON to one of those" >&2
        exit 1
    }
    touch "$environment/installed-$version"
fi

fresh=$(mktemp -d)
trap 'rm -rf "$fresh"' EXIT
# Mapping the folder makes the stubs import each other by their real package name.
"$environment/bin/python" -m grpc_tools.protoc "-I$package=protos/dyncp/v1" \
    --python_out="$fresh" --pyi_out="$fresh" --grpc_python_out="$fresh" \
    protos/dyncp/v1/scheduler.proto

if [[ $# -eq 0 ]]; then
    cp "$fresh/$package"/* "$package/"
elif ! diff -r -x __init__.py -x __pycache__ "$fresh/$package" "$package"; then
    echo "the stubs do not match protos/; run $0" >&2
    exit 1
fi
