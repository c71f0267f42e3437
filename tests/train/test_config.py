import subprocess
import sys

import pytest

from trapezia.config import list_settings
from trapezia.errors import UserError
from trapezia.models.costs import parameter_count
from trapezia.train.config import BatchConfig, TrainConfig, load_config, to_yaml
from trapezia.train.deepspeed_settings import build_deepspeed_config
from trapezia.train.schedule import learning_rate, split_batch


@pytest.mark.parametrize(
    ("preset", "overrides", "parameters"),
    [
        ("187m", {}, 187_291_968),
        ("187m", {"model.rope_fraction": 0}, 186_997_056),
        ("444m", {}, 444_195_328),
        ("444M", {"model": {"rope_fraction": "0"}}, 443_408_896),
        ("187m-siso", {}, 186_849_600),
        ("443m-siso", {}, 443_015_680),
        ("1.5b-siso", {}, 1_494_723_584),
        ("1.5b-mimo", {}, 1_497_082_880),
    ],
)
def test_presets_have_the_published_sizes(preset, overrides, parameters):
    assert parameter_count(load_config(preset, overrides).model) == parameters


@pytest.mark.parametrize(("preset", "peak"), [("187m", 3e-3), ("444m", 1.5e-3)])
def test_the_papers_schedule(preset, peak):
    config = load_config(preset)
    assert (config.steps, config.tokens_per_step) == (190_735, 524_288)
    rates = [learning_rate(config.optimizer, step, config.steps) for step in (1, 715, 95_725, 190_735)]
    assert rates == pytest.approx([peak / 715, peak, (peak + 1e-5) / 2, 1e-5])


@pytest.mark.parametrize(("ranks", "split"), [(1, (8, 32)), (16, (8, 2)), (32, (8, 1)), (64, (4, 1))])
def test_accumulation_follows_from_the_ranks(ranks, split):
    assert split_batch(BatchConfig(256, 8), ranks) == split


def test_a_written_config_reads_back(tmp_path):
    config = load_config("tiny", {"arm": "no: 1e3 é", "group": "1e3", "data.mix": {"a b": 1, "c.d": 2}})
    (tmp_path / "config.yaml").write_text(to_yaml(config))
    assert load_config(tmp_path / "config.yaml") == config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_extends_another_as_people_write_it(tmp_path, encoding):
    (tmp_path / "base.yml").write_text("extends: tiny\nsteps: 1e3\narm: 1.10\nstop_at: 010\n")
    text = "# café\r\nextends: base.yml\r\noptimizer:\r\n  lr: 3e-3\r\nmodel.d_model: 128\r\ncompile: Yes\r\n"
    (tmp_path / "mine.yaml").write_bytes(text.encode(encoding))
    config = load_config(tmp_path / "mine.yaml", {"seed": "7"})
    assert (config.steps, config.optimizer.lr, config.compile, config.seed) == (1000, 0.003, True, 7)
    assert (config.model.d_model, config.model.n_layers, config.arm, config.stop_at) == (128, 2, "1.10", 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", "stpes is not a setting. Did you mean steps?"),
        ("lr: 0.1", "Did you mean optimizer.lr?"),
        ("model: 3", "model is a section"),
        ("steps: 3\nsteps: 4", "line 2, is not valid YAML: steps is set twice"),
        ("batch.size: 3\nbatch: {size: 4}", "batch.size is set twice"),
        ("steps: 2.5", "must be a whole number"),
        ("steps: true", "steps is True, and must be a whole number"),
        ("arm: no", "must be text. Put it in quotes"),
        ("optimizer.betas: [0.9, 1]", "each value in it must be at least 0 and below 1"),
        ("batch.qqqqqqqqqqqqqqq: 1", "Choose from: size, micro."),
        ("steps: 0", "steps is 0, and must be above 0"),
        ("optimizer.lr: .nan", "must be a finite number"),
        ("optimizer.betas: [0.9]", "must be a list of 2"),
        ("precision: fp16", "must be one of: auto, bf16, fp32"),
        ("data: {path: a, mix: {b: 1}}", "data.mix is set too"),
        ("\n", "is empty"),
        ("batch:\n\tsize: 4", "indent with spaces"),
        ("batch:\n\xa0\xa0size:\xa00", "batch.size is 0"),
        ("compile: true\ndeepspeed.zero_stage: 3", "ZeRO 3's hooks"),
        ("- steps", "should hold `key: value` lines"),
        ("extends: mine.yaml", "extends itself"),
        ("deepspeed.settings: {bf16: {enabled: true}}", "may not set bf16.enabled"),
        ("deepspeed.settings: {zero_optimization: {stage: 2}}", "Use deepspeed.zero_stage"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError) as refusal:
        load_config(tmp_path / "mine.yaml")
    assert message in str(refusal.value)


def test_bounds_hold_for_a_config_that_python_builds():
    with pytest.raises(UserError, match=r"batch\.size is 0, and must be above 0"):
        BatchConfig(size=0)


def test_numerals_of_no_stated_type_become_numbers():
    options = {"deepspeed.settings": "{steps_per_print: 5e8}", "model.mixer_options": "{a: 1.0, b: [2, x]}"}
    config = load_config("tiny", {"model.mixer": "mine:Mixer", **options})
    assert repr(config.deepspeed.settings) == "{'steps_per_print': 500000000}"
    assert repr(config.model.mixer_options) == "{'a': 1.0, 'b': [2, 'x']}"


def test_a_key_describes_itself():
    key = list_settings(TrainConfig)["optimizer.betas"]
    described = key.type_text, key.default_text, key.bounds_text
    assert described == ("a list of 2 finite numbers", "[0.9, 0.95]", "at least 0 and below 1")


def test_a_users_deepspeed_file_is_laid_over_ours(tmp_path):
    (tmp_path / "ds.json").write_text(
        '{\n\t"train_batch_size": "auto",\n\t"fp16": {"enabled": false, "loss_scale": 0},\n'
        '\t"zero_optimization": {"stage": 1, "reduce_bucket_size": 5e8,\n'
        '\t\t"offload_param": {"device": "none"}}\n}'
    )
    user = load_config("tiny", {"deepspeed.settings": tmp_path / "ds.json"}).deepspeed.settings
    settings = build_deepspeed_config(user, zero_stage=1, micro=8, accumulation=2, clip=1.0, bf16=True)
    assert settings["zero_optimization"] == {"stage": 1, "overlap_comm": True, "reduce_bucket_size": 5e8}
    assert not {"fp16", "train_batch_size"} & settings.keys()


def test_flags_are_read_as_the_file_is():
    from jsonargparse import ArgumentParser

    from trapezia.cli.train import add_config_flags, parse_config

    parser = ArgumentParser()
    add_config_flags(parser)
    words = (
        "--config tiny --compile --probe.lengths 256 1000 --optimizer.betas=[0.8,0.9] --arm 007 --steps 1_000"
    )
    config = parse_config(parser.parse_args([*words.split(), "--data.mix", "{a: 3, b: 1}"]))
    assert (config.compile, config.probe.lengths, config.optimizer.betas) == (True, (256, 1000), (0.8, 0.9))
    assert (config.arm, config.steps, config.data.mix) == ("007", 1000, {"a": 3, "b": 1})


def test_help_needs_no_torch():
    program = (
        "import contextlib, sys; from trapezia.cli.main import main\n"
        "for command in ('train', 'plan'):\n"
        "    with contextlib.suppress(SystemExit): main([command, '--help'])\n"
        "assert not {'torch', 'pydantic'} & sys.modules.keys()"
    )
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.count("--checkpoint.every_minutes") >= 2
