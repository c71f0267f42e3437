from pathlib import Path

import pytest

from support.studies import parse_flags, parse_training
from trapezia.config import flatten_config
from trapezia.errors import UserError
from trapezia.study.config import PRESETS, load_study, parse_assignments
from trapezia.study.folder import Record, StudyFolder, write_record
from trapezia.study.planning import plan_steps
from trapezia.study.runs import list_runs
from trapezia.study.steps import Evaluate, ReadText, Train, find_due_steps, parse_action
from trapezia.train.config import load_config

OUT = StudyFolder(Path("/out"))


def study_in(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.yaml").write_bytes(text.encode(encoding))
    return load_study(tmp_path / "study.yaml")


def by_name(study, **options):
    return {step.name: step for step in plan_steps(study, OUT, **options)}


def assert_words_say_what_the_action_does(step):
    """Both to the command's own parser, and to whatever reads the stored step."""
    flags, stored = parse_flags(step), parse_action(step.command)
    match step.action:
        case Train(config=config):
            assert parse_training(step) == stored.config == config
        case Evaluate(evaluator=evaluator, options=options):
            assert evaluator.parse_flags({key: flags[key] for key in evaluator.list_flags()})[0] == options
            assert (stored.options, stored.run) == (options, step.action.run)
        case ReadText():
            assert stored == step.action


@pytest.mark.parametrize("preset", PRESETS.names())
def test_every_preset_gives_valid_commands_in_a_possible_order(preset):
    clips = {"data.clips": "a.mp4", "data.held_out_clips": "b.mp4"} if preset == "aperture-onset" else {}
    # The paper's sweep has 2,016 runs that may be trained, and its models differ in one key.
    clips |= {"arms": "underdamped", "seeds": [1, 2, 3]} if preset == "tracking-paper" else {}
    seeds = {"seeds": [1]} if preset in ("aperture-onset", "aperture-rate") else {}
    steps = plan_steps(load_study(preset, clips | seeds), OUT)
    for position, step in enumerate(steps):
        for each in step.candidates.values() or [step]:
            assert_words_say_what_the_action_does(each)
        assert set(step.needs) <= {earlier.name for earlier in steps[:position]}
    for array in {step.array for step in steps} - {None}:
        assert len({step.ranks for step in steps if step.array == array}) == 1


def test_the_paper_s_study_has_its_four_runs_and_every_evaluator_and_probe():
    steps = by_name(load_study("paper"))
    for size, ranks, lr in (("187m", 16, 3e-3), ("444m", 32, 1.5e-3)):
        for arm, fraction in (("non-rotary", 0), ("rotary", 0.5)):
            step = steps[f"train-{size}-{arm}-seed-42"]
            config = parse_training(step)
            assert (step.ranks, config.optimizer.lr, config.model.rope_fraction) == (ranks, lr, fraction)
            assert (config.steps, config.tokens_per_step, config.probe.data) == (
                190_735,
                524_288,
                "fla-hub/pg19",
            )
            assert step.needs == ["prepare", "smoke-report"]
    assert int(parse_flags(steps["prepare"]).max_tokens) > 190_735 * 524_288

    def commands(prefix, arm):
        chosen = [
            step
            for step in steps.values()
            if step.array and f"{prefix}train-444m-{arm}-seed-42" in step.needs
        ]
        return {" ".join(step.command[:2]) for step in chosen}

    every = {f"eval {name}" for name in ("pg19", "corpus", "longbench", "tasks", "recall")}
    every |= {f"probe {name}" for name in ("perplexity", "layers", "state", "phase")}
    assert commands("", "rotary") == commands("smoke-", "rotary") == every
    assert commands("", "non-rotary") == every - {"probe perplexity", "probe layers"}
    assert "non-rotary" in steps["report"].command[1]
    # Only an evaluation that reads the prepared data has it made again.
    assert steps["fineweb-edu-444m-rotary-seed-42"].needs == ["train-444m-rotary-seed-42", "prepare"]
    assert steps["pg19-444m-rotary-seed-42"].needs == ["train-444m-rotary-seed-42"]


def test_a_paper_study_that_was_finished_without_recall_runs_only_that_and_its_report(tmp_path):
    folder = StudyFolder.at(tmp_path)
    for step in plan_steps(load_study("paper", {"evaluations.recall": None}), folder):
        if Path(step.output) != folder.data and Path(step.output) != folder.smoke.data:
            Path(step.output).parent.mkdir(parents=True, exist_ok=True)
            Path(step.output).touch()
        write_record(folder.record(step.name), Record("finished", step.key(folder)))
    due = [step.name for step in find_due_steps(plan_steps(load_study("paper"), folder), folder)]
    runs = [f"{size}-{arm}-seed-42" for size in ("187m", "444m") for arm in ("non-rotary", "rotary")]
    assert due == [*(f"recall-{run}" for run in runs), "report"]


def test_the_smoke_test_keeps_the_shapes_and_ranks_and_has_its_own_folder():
    study = load_study("paper", {"seeds": [1, 2, 3]})
    real, smoke = by_name(study)["train-444m-rotary-seed-1"], by_name(study, smoke_only=True)
    save, resume = smoke["smoke-save-444m-rotary-seed-1"], smoke["smoke-train-444m-rotary-seed-1"]

    long, short = flatten_config(parse_training(real)), flatten_config(parse_training(resume))
    assert {key for key in long if long[key] != short[key]} == {
        *("steps", "run_dir", "data.path", "optimizer.warmup_fraction", "validation.tokens", "probe.books")
    }
    assert (short["steps"], parse_training(save).stop_at, resume.ranks, resume.needs) == (
        50,
        25,
        32,
        [save.name],
    )
    assert resume.projected_steps == 3 * 190_735
    assert all(step.output.startswith("/out/smoke/") for step in smoke.values())


def test_runs_are_the_product_of_grid_arms_and_seeds_and_the_arm_has_the_last_word(tmp_path):
    study = study_in(
        tmp_path,
        """
        train: {extends: tiny, data.path: /set, model: {n_layers: 5}, compile: true}
        arms: {base: , deep: {model.n_layers: 7, compile: false}}
        grid:
          optimizer.lr: [1e-3, 0.02]
          width: {thin: {model.d_model: 32, model.n_layers: 6}}
        seeds: [3, 4]
        """,
    )
    steps = plan_steps(study, OUT)
    configs = [parse_training(step) for step in steps[:-1]]
    assert [(c.group, c.optimizer.lr, c.arm, c.model.n_layers, c.compile, c.seed) for c in configs] == [
        (group, lr, arm, layers, compiled, seed)
        for group, lr in (("lr=1e-3-thin", 1e-3), ("lr=0.02-thin", 0.02))
        for arm, layers, compiled in (("base", 6, True), ("deep", 7, False))
        for seed in (3, 4)
    ]
    assert {step.array for step in steps[:-1]} == {"train"}


def test_a_user_s_training_file_is_spelled_out_in_the_command(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: tiny\ndata.mix: {/a b: 1, /c: 2}\noptimizer.betas: [0.8, 0.9]\n"
        "deepspeed.settings: {zero_optimization: {overlap_comm: false}}\n"
    )
    [step, _] = plan_steps(study_in(tmp_path, "train: {extends: mine.yaml}\narms: {only: }"), OUT)
    expected = load_config(tmp_path / "mine.yaml", {"arm": "only", "run_dir": "/out/runs/only/seed-42"})
    (tmp_path / "mine.yaml").unlink()
    assert parse_training(step) == expected


def test_set_edits_replaces_and_removes():
    words = [
        "evaluations.pg19.lengths=[500, 900]",
        "evaluations.tasks=null",
        "arms.half.model.rope_fraction=0.25",
    ]
    words += ["data.books=my books, vol 1", "data.sources=a b.txt", "smoke=false", "grid.size=null"]
    study = load_study("paper", parse_assignments([*words, "train.extends=tiny"]))
    steps = by_name(study)

    assert list(study.arms) == ["non-rotary", "rotary", "half"] and "tasks" not in study.evaluations
    flags = parse_flags(steps["pg19-half-seed-42"])
    assert ([*map(int, flags.lengths)], flags.data) == ([500, 900], ["my books, vol 1"])
    assert parse_training(steps["train-half-seed-42"]).probe.data == "my books, vol 1"
    assert steps["prepare"].command[1] == "a b.txt"


def test_an_evaluation_s_flags_are_spelled_as_its_command_takes_them():
    words = [f"evaluations.pg19.{each}" for each in ("lengths=500,900", "protocol=Probe", "trust_code=yes")]
    step = by_name(load_study("tiny", parse_assignments(words)))["pg19-rotary-seed-42"]
    assert "--lengths 500 900 --protocol probe --trust_code --data" in step.command_line
    assert_words_say_what_the_action_does(step)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert study_in(tmp_path, "extends: tiny\r\nseeds: [7]\r\n", "utf-8-sig") == load_study(
        "tiny", {"seeds": 7}
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 3", "Did you mean seeds"),
        ("data: {source: x}", "Did you mean data.sources"),
        ("arms: {a: {model.rope: 0}}", r"In arms.a, model.rope is not a setting"),
        ("arms: {a: {model.rope_fraction: 2}}", r"In arms\.a, model\.rope_fraction is 2"),
        ("arms: {a: {optimizer.min_lr: 1}}", "In the arm a: optimizer.min_lr is 1"),
        ("evaluations.pg19.lengths: [10]", "pg19-non-rotary-seed-42 cannot run.*must exceed"),
        ("arms: [a, b]", "arms is .* must hold"),
        ("arms: {}", "no arms"),
        ("arms: {../up: {}}", "cannot name a folder"),
        ("arms: {off: {}}", "quote on, off"),
        ("arms: {a: {seed: 1}}", "which the study gives each run"),
        ("seeds: [1, 1]", "distinct"),
        ("seeds: [-1]", "seed is -1"),
        ("train: {ranks: 3}", "3 ranks cannot share"),
        ("train: {extends: absent.yaml}", "neither a YAML file nor a preset"),
        ("grid: {optimizer.lr: 0.1}", "must list distinct values"),
        ("grid: {optimizer.lr: [0.1, 0.1]}", "must list distinct values"),
        (f"grid: {{steps: {list(range(1, 1002))}}}", "2,002 runs, and the limit"),
        ("evaluations: {x: {command: rm -rf}}", "must name an evaluator"),
        ("evaluations: {x: {command: eval pg91}}", "'eval pg91' is not an evaluator"),
        ("evaluations: {x: {command: eval pg19, lenghts: [2]}}", "x-non-rotary-seed-42 cannot run.*lenghts"),
        ("evaluations: {x: {command: eval pg19, out: y}}", "may not set name, out"),
        ("train.extends: parity\nevaluations.pg19.data: validation", "a task has no such split"),
        ("evaluations: {train: {command: eval pg19}}", "Two steps would be called"),
        ("data: {vocab_size: null}", "needs a data.tokenizer"),
        ("data: {sources: [], hold_out: 0}", "no text"),
    ],
    ids=lambda value: value[:30],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        plan_steps(study_in(tmp_path, f"extends: tiny\n{text}\n"), OUT)


def test_a_file_that_extends_itself_is_refused(tmp_path):
    with pytest.raises(UserError, match="extends itself"):
        list_runs(study_in(tmp_path, "extends: study.yaml"))
