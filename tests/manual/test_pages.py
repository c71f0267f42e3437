"""What the manual shows is real: its links, commands, files, names and key tables."""

import pkgutil
import re
import runpy

import pytest

from support.manual import PAGES, ROOT, code_blocks, example, shell_commands
from trapezia.cli.main import COMMANDS, parse
from trapezia.config import list_settings

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def links(page):
    """The file and the anchor of each relative link."""
    for target in re.findall(r"\]\((?!https:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@each_page
def test_every_link_resolves(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_index_links_to_every_page_and_every_image_is_shown():
    index = (ROOT / "docs" / "README.md").resolve()
    assert set(index.parent.rglob("*.md")) - {path for path, _ in links(index)} == {index}
    assert set(index.parent.glob("images/*")) <= {path for page in PAGES for path, _ in links(page)}


@each_page
def test_every_command_parses(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_evals.py").write_text(example("my_evals.py"))  # It declares its own flags.
    for script in code_blocks(page, "sh"):
        for words in shell_commands(script):
            parse(words)
    for mention in re.findall(r"`trapezia ([a-z][^`]*)`", prose(page)):
        assert any(f"{mention} ".startswith(f"{name} ") for name in COMMANDS), mention


@each_page
def test_every_source_file_and_python_name_exists(page):
    text = page.read_text(encoding="utf-8")
    folders = "trapezia|data|models|kernels|train|eval|slurm|tests|scripts|benchmarks"
    for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w/]+\.(?:py|sh|sbatch)\b", text):
        assert (ROOT / path).is_file(), path
    for module, names in re.findall(r"^from (trapezia\S*) import (.+)$", text, re.MULTILINE):
        for name in names.split(", "):
            pkgutil.resolve_name(f"{module}.{name}")
    # A name with one dot is a stored format.
    for name in re.findall(r"`(trapezia(?:\.\w+){2,})", prose(page)):
        pkgutil.resolve_name(name)


def test_each_stop_of_the_architectures_tours_names_what_its_file_holds():
    page = ROOT / "docs" / "architecture.md"
    stops = re.findall(r"^(\d+)\. \[(\S+)\](.*(?:\n +.*)*)", prose(page), re.MULTILINE)
    assert max(int(number) for number, _, _ in stops) <= 12
    for _, path, text in stops:
        source = (ROOT / path).read_text(encoding="utf-8")
        for name in re.findall(r"\w+", " ".join(re.findall(r"`(.*?)`", text))):
            assert re.search(rf"\b{name}\b", source), f"{name} in {path}"


def test_the_key_tables_are_current_and_complete():
    script = runpy.run_path(str(ROOT / "scripts" / "write_key_tables.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert script["update_tables"](page) == page, "Run `python scripts/write_key_tables.py`."
    keys = [key for config in script["CONFIGS"].values() for key in list_settings(config)]
    assert [key for key in keys if f"| `{key}` |" not in page] == []
