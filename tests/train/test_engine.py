"""The engine: bf16 is the precision of the arithmetic, and of nothing else."""

import subprocess
import sys

import deepspeed.comm
import pytest
import torch

from support.scripted_ranks import before_steps
from support.training import column, final_weights, train_words


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_weights_reduction_and_optimiser_stay_fp32_under_bf16(
    cli, data, finished, tmp_path, monkeypatch, stage
):
    products, sent, kept = set(), [], []

    def spying(collective):
        def call(*arguments, **options):
            sent.extend(value for value in arguments if torch.is_tensor(value) and value.numel() > 1000)
            return collective(*arguments, **options)

        return call

    for name in ("all_reduce", "reduce", "reduce_scatter_fn"):
        monkeypatch.setattr(deepspeed.comm, name, spying(getattr(deepspeed.comm, name)))

    def inspect(step, engine):
        if step == 2:
            projection = engine.model.backbone.layers[0].mixer.in_proj
            projection.register_forward_hook(lambda _, __, output: products.add(output.dtype))
            states = engine.inner.basic_optimizer.state
            kept.extend([*engine.model.parameters(), *states])
            kept.extend(state[name] for state in states.values() for name in ("exp_avg", "exp_avg_sq"))
            assert states
            # On CUDA, DeepSpeed keeps its own autocast and switches off any other.
            assert engine.inner.torch_autocast_enabled()

    settings = {"precision": "bf16", "deepspeed.zero_stage": stage, "stop_at": 3, "batch.micro": 4}
    with before_steps(inspect):
        assert cli(*train_words(data, tmp_path, settings)).status == 75
    assert products == {torch.bfloat16}
    assert {tensor.dtype for tensor in kept} == {tensor.dtype for tensor in sent} == {torch.float32}
    assert column(tmp_path, "loss") == pytest.approx(column(finished, "loss")[:3], abs=0.02)


@pytest.mark.parametrize("stage", [0, 1])
def test_gradients_are_sent_while_the_backward_pass_runs(cli, data, tmp_path, monkeypatch, stage):
    events, all_reduce = [], deepspeed.comm.all_reduce
    monkeypatch.setattr(
        deepspeed.comm,
        "all_reduce",
        lambda *given, **more: (events.append("sent"), all_reduce(*given, **more))[1],
    )

    def listen(_, engine):
        events.clear()
        first_weight = engine.model.backbone.layers[0].norm.weight
        first_weight.register_hook(lambda _: events.append("first layer"))

    # A bucket must be smaller than the model, as ours is than the paper's.
    settings = {"steps": 1, "deepspeed.settings": "{zero_optimization: {reduce_bucket_size: 30000}}"}
    settings["deepspeed.zero_stage"] = stage
    with before_steps(listen):
        assert cli(*train_words(data, tmp_path, settings)).status == 0
    assert events.index("sent") < events.index("first layer")


@pytest.mark.gpu
@pytest.mark.slow
def test_a_run_on_a_gpu_follows_the_cpu_and_resumes_exactly(data, finished, tmp_path):
    def train(run, **settings):
        # A process of its own, because DeepSpeed keeps to the first kind of device that it meets.
        words = train_words(data, tmp_path / run, {"device": "auto", "backend": "triton", **settings})
        return subprocess.run([sys.executable, "-m", "trapezia", *words]).returncode

    assert [train("whole"), train("resumed", stop_at=3), train("resumed")] == [0, 75, 0]
    assert "precision: bf16" in (tmp_path / "whole" / "config.yaml").read_text()
    assert column(tmp_path / "whole", "loss") == pytest.approx(column(finished, "loss"), abs=0.05)
    assert final_weights(tmp_path / "resumed") == final_weights(tmp_path / "whole")
