"""Parameter lists of the releases that we support but cannot run here, kept in signatures.json.

To add or refresh a release, fetch its wheel (for any platform) and pass it to this script:

    pip download --no-deps transformer-engine==2.21.0
    python -m tests.attention.signatures transformer_engine-2.21.0-py3-none-any.whl
"""

import argparse
import ast
import inspect
import json
import re
import zipfile
from pathlib import Path

_FILE = Path(__file__).with_suffix(".json")
_TE_SOURCE = "transformer_engine/pytorch/attention/dot_product_attention/dot_product_attention.py"
_TE_METHODS = ("__init__", "set_context_parallel_group", "forward")
_TORCH_SOURCE = "torchgen/packaged/ATen/native/native_functions.yaml"
_TORCH_OPERATORS = (
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


def versions(package):
    return list(json.loads(_FILE.read_text())[package])


def signature(package, version, function):
    """The real parameters, with their defaults. A default that is not a literal reads as `...`."""
    parameters = json.loads(_FILE.read_text())[package][version][function]
    return inspect.signature(eval(f"lambda {parameters}: None"))


def _literal(node):
    try:
        return repr(ast.literal_eval(node))
    except ValueError:
        return "..."


def _read_transformer_engine(wheel):
    module = ast.parse(wheel.read(_TE_SOURCE))
    (cls,) = (n for n in module.body if getattr(n, "name", None) == "DotProductAttention")
    methods = {n.name: n.args for n in cls.body if getattr(n, "name", None) in _TE_METHODS}
    for name, args in methods.items():
        if args.posonlyargs or args.kwonlyargs or args.vararg or args.kwarg:
            raise SystemExit(f"{name} now has a kind of parameter that this script cannot read")
        names = [arg.arg for arg in args.args[1:]]
        defaults = [f"={_literal(node)}" for node in args.defaults]
        defaults = [""] * (len(names) - len(defaults)) + defaults
        yield name, ", ".join(map("".join, zip(names, defaults, strict=True)))


def _read_torch(wheel):
    text = wheel.read(_TORCH_SOURCE).decode()
    for name in _TORCH_OPERATORS:
        parameters = re.search(rf"func: {name}\((.*?)\) ->", text)[1].split(", ")
        yield name, ", ".join(parameter.split()[-1] for parameter in parameters)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("wheels", nargs="+", type=Path, help="of transformer-engine or torch")
    readers = {"transformer_engine": _read_transformer_engine, "torch": _read_torch}
    facts = json.loads(_FILE.read_text()) if _FILE.exists() else {}
    for path in parser.parse_args().wheels:
        package, version = path.name.split("-")[:2]
        with zipfile.ZipFile(path) as wheel:
            facts.setdefault(package, {})[version] = dict(readers[package](wheel))
    _FILE.write_text(json.dumps(facts, indent=2) + "\n")


if __name__ == "__main__":
    main()
