"""The README and the docs: examples run, links lead somewhere, and the index is complete."""

import inspect
import re
from pathlib import Path

import pytest
import torch
from support import downloads

import causal_conv

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
USERS_PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
INDEX = ROOT / "docs" / "api.md"
MOST_LINES = 200
EXAMPLE = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.DOTALL | re.MULTILINE)
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
CODE = re.compile(r"^```.*?^```|`[^`\n]*`", re.DOTALL | re.MULTILINE)
SIGNATURE = re.compile(r"^ *([\w.]+)\(([^()]*)\)", re.MULTILINE)
LINK = re.compile(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)")
VARIABLE = re.compile(r"""(?:environ(?:\.get\(|\[)|getenv\(|setting\()["']([A-Z][A-Z\d_]+)""")

pytestmark = pytest.mark.not_emulated


def name(page):
    return str(page.relative_to(ROOT))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def links(page):
    for target, anchor in LINK.findall(CODE.sub("", page.read_text())):
        yield (page.parent / target).resolve() if target else page, anchor


def sources(*folders):
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return [
        path.read_text() for path in paths if path.suffix in (".py", ".h", ".cpp", ".cu", ".cuh")
    ]


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=name)
def test_examples(page, tmp_path, monkeypatch):
    examples = EXAMPLE.findall(page.read_text())
    code = "".join(examples)
    if torch.cuda.is_available():  # Only a machine that runs the tests on a GPU may lack these.
        for package in re.findall(r"^from (datasets|diffusers|peft|trl) ", code, re.MULTILINE):
            pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    downloads.provide(code, monkeypatch)
    variables = {"__name__": "example"}
    for example in examples:
        # A page is read in order, but a reader of the README copies only the one that they need.
        exec(compile(example, page.name, "exec"), {**variables} if page == README else variables)


def test_no_example_escapes_by_its_fence():
    """A block that is not marked as Python is not run, so each must say what it is."""
    blocks = [block for page in USERS_PAGES for block in BLOCK.findall(page.read_text())]
    assert {block.split("\n")[0] for block in blocks} <= {"```python", "```sh", "```text"}


def test_signatures_are_those_of_the_code():
    def parameters(function):
        found = inspect.signature(function).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in found]

    names = {"causal_conv": causal_conv}
    for module in (causal_conv.engines, causal_conv.nn, causal_conv):
        names |= {attribute: getattr(module, attribute) for attribute in module.__all__}
    names["nn"] = causal_conv.nn
    text = "".join(EXAMPLE.sub("", page.read_text()) for page in USERS_PAGES)
    written = [
        (path, arguments)
        for path, arguments in SIGNATURE.findall(text)
        if path.partition(".")[0] in names and arguments != "..."
    ]
    assert len(written) > 20
    for path, arguments in written:
        assert parameters(eval(f"(lambda {arguments}: 0)")) == parameters(eval(path, names)), path


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name)
def test_links(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{name(path)}#{anchor}"


def test_the_pages_that_the_source_names_exist():
    for text in sources(
        "builder", "causal_conv", "causal_conv_plugins", "compat", "csrc", "scripts"
    ):
        for target, anchor in re.findall(r"(docs/[\w/-]+\.md)(?:#([\w-]+))?", text):
            assert (ROOT / target).exists()
            assert not anchor or anchor in anchors(ROOT / target), f"{target}#{anchor}"


def test_the_scripts_that_the_pages_name_exist():
    named = {path for p in PAGES for path in re.findall(r"scripts/[\w/]+\.\w+", p.read_text())}
    assert not [path for path in named if not (ROOT / path).exists()]


def test_every_page_and_chart_can_be_reached_from_the_readme():
    reached, waiting = set(), [README.resolve()]
    while waiting:
        reached.add(page := waiting.pop())
        if page.suffix == ".md":
            waiting += {path for path, _ in links(page)} - reached
    assert not {path.resolve() for path in (*PAGES, *ROOT.glob("docs/charts/*"))} - reached


def test_pages_are_short():
    assert not [name(page) for page in PAGES if len(page.read_text().splitlines()) > MOST_LINES]


def indexed(text):
    """What stands in backticks in the first cell of each table row."""
    cells = re.findall(r"^\| ([^|]*)", text, re.MULTILINE)
    return {entry for cell in cells for entry in re.findall(r"`([^`]+)`", cell)}


def test_the_index_lists_the_public_names():
    def public(module, prefix):
        for attribute in module.__all__:
            value = getattr(module, attribute)
            if inspect.ismodule(value) and value is not causal_conv.reference:
                yield from public(value, f"{prefix}{attribute}.")
            else:
                yield prefix + attribute

    expected = {"__version__", *public(causal_conv, "")}
    for module in ("nn", "distributed"):
        expected |= {*public(getattr(causal_conv, module), f"{module}.")}
    listed = indexed(INDEX.read_text().partition("## Environment variables")[0])
    assert listed == expected
    assert set(causal_conv.reference.__all__) <= listed


def test_the_index_lists_the_environment_variables():
    listed = indexed(INDEX.read_text().partition("## Environment variables")[2])
    folders = ("builder", "causal_conv", "causal_conv_plugins", "compat", "csrc", "tests/emulator")
    product, tools = "".join(sources(*folders)), "".join(sources("scripts", "tests/integration"))
    read = {variable for variable in VARIABLE.findall(product) if not variable.startswith("UV_")}
    read |= {variable for variable in VARIABLE.findall(tools) if "CAUSAL_CONV" in variable}
    assert not read - listed
    assert not [variable for variable in listed if variable not in product + tools]
