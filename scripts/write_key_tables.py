"""Write the key tables of docs/reference/configuration.md from the fields of the config classes.

Run it after you add a setting or edit its help. A test fails until you have.
"""

import re
from pathlib import Path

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
    choices = ", ".join(f"`{str(choice).lower()}`" for choice in setting.choices)
    is_only_a_sign = setting.bounds in ({"ge": 0}, {"gt": 0}, {"ge": 1})  # not worth the reader's time
    allowed = choices or ("" if is_only_a_sign else setting.bounds_text)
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
