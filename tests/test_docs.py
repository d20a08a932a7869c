"""The manual's code runs, a page's blocks in order in one folder, and its tables are true."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from streampca.options import OPTIONS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(python|sh)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    steps = [
        code
        if language == "python"
        else f"__import__('subprocess').run(['bash', '-ec', {code!r}], check=True)"
        for language, code in blocks(page)
    ]
    # On standard input, so that the workers of a cluster do not run the page again.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [sys.executable, "-c", "exec(__import__('sys').stdin.read())"],
        input="\n".join(steps), cwd=tmp_path, env=os.environ | {"PATH": path, "MPLBACKEND": "agg"},
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 0, done.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "benchmarks/results.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_option_tables_give_every_option_and_its_default():
    section = (ROOT / "docs/api.md").read_text().split("\n## Options\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| ([^|]*) \|", section, re.MULTILINE)
    listed = [(name, repr(ast.literal_eval(default.strip("`")))) for name, default in rows]
    assert sorted(listed) == sorted((name, repr(each.default)) for name, each in OPTIONS.items())


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_install_brings_what_an_example_imports(example):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, required = project["optional-dependencies"], project["dependencies"]
    if example.name != "demo.py":  # `make demo` installs no extra
        for name in re.search(r"\[(.*)\]", extras["all"][0])[1].split(","):
            required += extras[name]
    installed = {re.match(r"[\w-]+", requirement)[0] for requirement in required}
    imported = set(re.findall(r"^ *(?:import|from) (\w+)", example.read_text(), re.MULTILINE))
    outside, providers = (
        imported - sys.stdlib_module_names - {"streampca"},
        packages_distributions(),
    )
    assert [name for name in outside if installed.isdisjoint(providers[name])] == []


def test_a_benchmark_row_replaces_only_the_row_of_its_name(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.tables import TABLES, Table

    for table in TABLES.values():
        before = table.page.read_text()
        last = before.split(f"## {table.heading}\n")[1].split("\n## ")[0].splitlines()[-1]
        cells = [cell.strip() for cell in last.split("|")[1:-1]]
        changed, added = [*cells[:-1], "new"], ["other", *cells[1:]]
        copy = Table(tmp_path / "page.md", table.heading, table.naming)
        copy.page.write_text(before)
        copy.write([*changed, "has no column"])
        copy.write(added)
        expected = "\n".join(f"| {' | '.join(row)} |" for row in (changed, added))
        assert copy.page.read_text() == before.replace(last, expected)
