"""Read the pages of the manual and their code blocks, so that tests can run the examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code_blocks(page, language=r"\w+"):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def example(name):
    """The code block that begins with `# name`, on whichever page it is."""
    [block] = [block for page in PAGES for block in code_blocks(page) if block.startswith(f"# {name}\n")]
    return block
