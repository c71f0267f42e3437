import re
from pathlib import Path


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[3] / "docs" / "aperture.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["multipliers"].shape == (3,)
