import pytest
import yaml

from trapezia.config import MAX_DEPTH, parse_yaml, read_yaml
from trapezia.errors import UserError


def multiplying(link):
    """Ten lines, each of which holds the one before it nine times."""
    lines = [f"l{i}: &l{i} " + link(f"*l{i - 1}" if i else "{x: y}") for i in range(10)]
    return "\n".join(lines)


BEYOND_LIMITS = {
    "lists": (multiplying(lambda alias: f"[{', '.join([alias] * 9)}]"), "aliases expand"),
    "merges": (multiplying(lambda alias: f"{{<<: [{', '.join([alias] * 9)}]}}"), "aliases expand"),
    "long text": (f"a: &a {'x' * 10_000}\nb: [{', '.join(['*a'] * 101)}]", "aliases expand"),
    "cycle": ("model: &m {mixer_options: *m}", r"\*m lies within"),
    "deep": ("steps: " + "[" * 100 + "]" * 100, "32 levels"),
    "deep JSON": ('{"a": ' * 5000 + "1" + "}" * 5000, "32 levels"),
    "deep by alias": (
        "l0: &l0 x\n" + "".join(f"l{i + 1}: &l{i + 1} [*l{i}]\n" for i in range(40)),
        "32 levels",
    ),
    "large": ("# " + "x" * 1_000_000, "1,000,000 bytes"),
}


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize("case", BEYOND_LIMITS)
def test_a_file_beyond_a_limit_is_refused(tmp_path, case, typed):
    text, message = BEYOND_LIMITS[case]
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=f"mine.yaml.*{message}"):
        read_yaml(tmp_path / "mine.yaml", typed=typed)


@pytest.mark.parametrize(
    "words",
    [
        "plan --config=FILE",
        "plan --config=tiny --deepspeed.settings=FILE",
        "study --config=FILE --out=OUT --dry_run",
        "study --config=tiny --out=OUT --slurm --site=FILE --dry_run",
    ],
)
def test_every_file_of_settings_meets_the_limits(cli, tmp_path, words):
    (tmp_path / "mine.yaml").write_text(BEYOND_LIMITS["cycle"][0])
    words = [
        word.replace("FILE", f"{tmp_path}/mine.yaml").replace("OUT", f"{tmp_path}/out")
        for word in words.split()
    ]
    outcome = cli(*words)
    assert outcome.status == 2 and "mine.yaml, line 1, is refused" in outcome.err


def test_aliases_merges_and_the_deepest_nest_read_as_pyyaml_reads_them():
    nest = "[" * (MAX_DEPTH - 1) + "1" + "]" * (MAX_DEPTH - 1)
    text = f"a: &a {{x: 1, y: 2.5}}\nb: &b {{<<: *a, y: 3}}\nc: {{<<: *b}}\nd: [*a, *a]\ne: {nest}"
    assert parse_yaml(text, "text", typed=True) == yaml.safe_load(text)
    assert parse_yaml(text, "text")["c"] == {"x": "1", "y": "3"}


def test_a_file_that_is_not_unicode_is_refused_and_not_guessed_at(tmp_path):
    (tmp_path / "mine.yaml").write_bytes("steps: 3\narm: Łódź\n".encode("cp1250"))
    with pytest.raises(UserError, match=r"line 2.*Save it as UTF-8"):
        read_yaml(tmp_path / "mine.yaml")
