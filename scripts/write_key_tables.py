"""Write the key tables of docs/reference/configuration.md from the fields of the config classes.

Run it after you add a setting or edit its help. A test fails until you have.
"""

import re
from pathlib import Path
from typing import Literal, get_args, get_origin

from trapezia.config import Setting, list_settings
from trapezia.data.media.recipe import MediaRecipe
from trapezia.slurm.site import Site
from trapezia.study.config import Study
from trapezia.train.config import TrainConfig

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "configuration.md"
CONFIGS = {"train": TrainConfig, "study": Study, "site": Site, "media": MediaRecipe}
# A table follows its marker, which names a config and the sections to list. `.` is the top level.
TABLE = re.compile(r"^<!-- keys: (\w+) (.+) -->\n(?:\|.*\n)*", re.MULTILINE)


def format_row(setting: Setting) -> str:
    choices = [
        f"`{str(choice).lower()}`"
        for kind in (setting.type, *get_args(setting.type))
        if get_origin(kind) is Literal
        for choice in get_args(kind)
    ]
    allowed = ", ".join(choices) or setting.bounds_text
    meaning = f"{setting.help} ({allowed})" if allowed else setting.help
    return f"| `{setting.key}` | {setting.default_text} | {meaning} |\n"


def format_table(marker: re.Match[str]) -> str:
    config, sections = marker.groups()
    rows = [
        format_row(setting)
        for key, setting in list_settings(CONFIGS[config]).items()
        if (key.rpartition(".")[0] or ".") in sections.split()
    ]
    return f"<!-- keys: {config} {sections} -->\n| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"


def update_tables(page: str) -> str:
    return TABLE.sub(format_table, page)


if __name__ == "__main__":
    PAGE.write_text(update_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
