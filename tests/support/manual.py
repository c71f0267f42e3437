"""Read the pages of the manual and their code blocks, so that tests can run the examples."""

import re
import shlex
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


def shell_commands(script):
    """The words after `trapezia` in each command of a shell script, also under a launcher."""
    arguments = []
    for line in script.replace("\\\n", " ").splitlines():
        words = shlex.split(line, comments=True)
        if words[:2] == ["set", "--"]:
            arguments = words[2:]
        elif "trapezia" in words and words[0] != "python":
            given = words[words.index("trapezia") + 1 :]
            yield [each for word in given for each in (arguments if word == "$@" else [word])]
