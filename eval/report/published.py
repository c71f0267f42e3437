"""The paper's figures, for runs that follow its recipe."""

from collections.abc import Mapping
from typing import Any

from trapezia.eval.harness.suite import TASK_CONTEXT
from trapezia.eval.longbench.scoring import MAX_PROMPT_TOKENS
from trapezia.eval.report.arms import Arm
from trapezia.eval.report.comparison import VALIDATION_LOG, Comparison, is_e_split
from trapezia.eval.report.outcomes import Outcome
from trapezia.tables import Table

PAPER = "Liang and Song, “Understanding Mamba-3 Through Oscillatory Dynamics” (arXiv:2610.13341)"
RECIPE: dict[str, Any] = {
    "steps": 190_735,
    "init_from": None,
    "model.mixer": "mamba3",
    "model.vocab_size": 128_256,
    "model.d_state": 128,
    "model.head_dim": 64,
    "model.expand": 2,
    "model.n_groups": 1,
    "model.mimo_rank": 4,
    "model.dynamics": "rotary",
    "model.out_norm": False,
    "model.decay_activation": "heavy_tail",
    "model.decay_floor": 1e-4,
    "model.tie_embeddings": True,
    "data.context": 2048,
    "data.reset_documents": False,
    "batch.size": 256,
    "optimizer.min_lr": 1e-5,
    "optimizer.warmup_fraction": 0.00375,
    "optimizer.cosine_steps": None,
    "optimizer.cooldown_steps": 0,
    "optimizer.betas": [0.9, 0.95],
    "optimizer.eps": 1e-8,
    "optimizer.weight_decay": 0.1,
    "optimizer.decayed": "projections",
    "optimizer.clip": 1.0,
}
ADDITIONS = ("model.attention_every", "model.picture_features", "model.sound_features")  # the paper has none
SIZES = {
    "187M": {"model.d_model": 768, "model.n_layers": 12, "model.d_mlp": 1280, "optimizer.lr": 3e-3},
    "444M": {"model.d_model": 1024, "model.n_layers": 24, "model.d_mlp": 1792, "optimizer.lr": 1.5e-3},
}
VARIANTS = {0.0: "non-rotary", 0.5: "rotary"}  # by model.rope_fraction
PROTOCOL = {"num_fewshot": {}, "max_length": TASK_CONTEXT, "max_prompt_tokens": MAX_PROMPT_TOKENS}

# The published measures, each with the evaluator and key of ours that stands beside it.
MEASURES = {
    "Validation perplexity (published: FineWeb-Edu)": ("train", "perplexity"),
    "LAMBADA perplexity": ("tasks", "task/lambada_openai/perplexity"),
    "Mean of the seven tasks": ("tasks", "mean"),
    "LongBench-E": ("longbench", "mean"),
}
FIGURES = {
    "187M non-rotary": (16.32, 38.04, 43.63, 9.76),
    "187M rotary": (16.18, 32.97, 43.43, 9.53),
    "444M non-rotary": (12.68, 18.38, 50.18, 10.61),
    "444M rotary": (12.60, 17.19, 51.08, 13.22),
}


def paper_model(config: Mapping[str, Any]) -> str | None:
    """The key in FIGURES of the model that a configuration trains, with any seed."""
    variant = VARIANTS.get(config.get("model.rope_fraction", -1))
    if variant is None or any(config.get(key) for key in ADDITIONS):
        return None
    if any(key.startswith("data.mix.") for key in config):
        return None
    for size, shape in SIZES.items():
        if all(config.get(key) == value for key, value in (RECIPE | shape).items()):
            return f"{size} {variant}"
    return None


def published_figures(comparison: Comparison) -> list[dict[str, Any]]:
    """For each arm that is one of the paper's models, its published figures and ours."""
    rows = []
    for arm in comparison.group.arms:
        model, *others = {paper_model(member.config) for member in arm.members}
        if model is None or others:
            continue
        for (label, source), figure in zip(MEASURES.items(), FIGURES[model], strict=True):
            ours = _ours(comparison, arm, *source)
            rows.append(
                {"arm": arm.name, "model": model, "measure": label, "ours": ours, "published": figure}
            )
    return rows


def published_table(comparison: Comparison) -> Table | None:
    if not (figures := published_figures(comparison)):
        return None
    rows = [
        [
            row["measure"],
            row["arm"],
            "–" if row["ours"] is None else f"{row['ours']:.2f}",
            f"{row['published']:.2f}",
        ]
        for row in sorted(figures, key=lambda row: list(MEASURES).index(row["measure"]))
    ]
    note = (
        f"Published by {PAPER} for one seed, with no interval; not measured here. These arms have the "
        "paper's model and recipe; the figures are comparable if the data was the paper's too."
    )
    return Table("Beside the published figures", ("Measure", "Arm", "Measured here", "Published"), rows, note)


def _ours(comparison: Comparison, arm: Arm, evaluator: str, key: str) -> float | None:
    for benchmark in comparison.benchmarks:
        if benchmark.evaluator != evaluator or (evaluator == "train" and benchmark.name != VALIDATION_LOG):
            continue
        outcomes = list(filter(_follows_protocol, benchmark.outcomes[arm]))
        for what in benchmark.measures:
            means = [each.samples[what].mean for each in outcomes if what in each.samples]
            if what.key == key and means:
                return what.display(sum(means) / len(means))
    return None


def _follows_protocol(outcome: Outcome) -> bool:
    """Whether it is of the finished, unperturbed model, on every item and with the paper's prompts."""
    if found := outcome.evaluation:
        altered = any(found.protocol.get(key, value) != value for key, value in PROTOCOL.items())
        if altered or found.limit or found.intervention or not is_e_split(found):
            return False
    return outcome.is_final
