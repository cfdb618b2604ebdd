"""The manual against the product."""

import argparse
import ast
import importlib
import re
import shlex
import textwrap
from pathlib import Path

import pytest

import dyncp
from trainer.app.flags import parse_args
from trainer.check.flags import parse_check_args

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) - {target for target, _ in links(PAGES[0])} == set()


def test_the_api_page_has_every_public_name():
    modules = dyncp, dyncp.huggingface, dyncp.rollouts, dyncp.megatron
    names = {name for module in modules for name in module.__all__}
    listed = re.findall(r"`(?:dyncp\.)?(\w+)`", (ROOT / "docs/api.md").read_text())
    assert names - set(listed) == set()


def blocks(page, *languages):
    found = re.findall(r"```(\w*)\n(.*?)```", page.read_text(), flags=re.DOTALL)
    return [textwrap.dedent(text) for language, text in found if language in languages]


def test_pages_and_examples_import_what_the_front_door_has():
    programs = [(page.name, text) for page in PAGES for text in blocks(page, "python")]
    programs += [(path.name, path.read_text()) for path in (ROOT / "examples").glob("*.py")]
    imported = [
        (where, node.module, alias.name)
        for where, text in programs
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.ImportFrom)
        and node.module.split(".")[0] in ("dyncp", "scheduler_service", "trainer")
        for alias in node.names
    ]
    assert imported
    assert [
        (where, module, name)
        for where, module, name in imported
        if not module.startswith("dyncp") or name not in dir(importlib.import_module(module))
    ] == []


def test_the_commands_on_the_pages_parse():
    text = "".join(text for page in PAGES for text in blocks(page, "sh", "console"))
    commands = re.findall(
        r"(?m)(?:^|^\$ |-m )(dyncp \w+|dyncp\.train|dyncp\.check)(.*)", text.replace("\\\n", "")
    )
    assert commands
    for command, rest in commands:
        words = [word for word in shlex.split(rest, comments=True) if word not in ("...", "&")]
        if command == "dyncp.train":
            source = {"--scheduler-addr", "--data-path"} & set(words)
            parse_args(words if source else [*words, "--data-path", "DATASET"])
        elif command == "dyncp.check":
            parse_check_args(words)
        else:
            parser = argparse.ArgumentParser(command, allow_abbrev=False)
            name = command.split()[1]
            importlib.import_module(f"scheduler_service.cli.{name}").add_arguments(parser)
            parser.parse_args(words)
