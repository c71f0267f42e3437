"""Estimate the memory that one rank needs, and choose the ZeRO stage by it."""

import math
from dataclasses import replace
from typing import Literal

from trapezia.kernels.contract import state_shapes
from trapezia.kernels.cross_entropy import CHUNK_ROWS
from trapezia.models.backend import scan_shape, snapshot_bytes
from trapezia.models.costs import block_bytes_per_token, parameter_count, state_size
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import BUCKET_ELEMENTS, tunes_sharding
from trapezia.train.optim import find_optimizer
from trapezia.train.schedule import split_batch

FLOAT = 4  # bytes
WIDTHS = {"bf16": 2, "fp32": FLOAT}
# What the process holds beside its tensors. The CPU's figure is measured, and the GPU's is assumed.
RUNTIME_BYTES = {"cpu": 0.5 * 2**30, "cuda": 2 * 2**30}
# Freed blocks that the allocator keeps, as a share of the tensors. It is fitted to runs on a CPU.
ALLOCATOR_SHARE = 0.2
# Stage 0 is chosen only with this much to spare, since the estimate is rough for some mixers.
SPARE_SHARE = 0.15


def choose_zero_stage(config: TrainConfig, ranks: int, device: str, memory_bytes: float) -> Literal[0, 1]:
    """Choose stage 0 if it fits in a rank's memory, because it sends two thirds of what stage 1 does."""
    if tunes_sharding(config.deepspeed.settings):
        return 1
    # On one rank, sharding would only add a copy.
    if ranks == 1 or not find_optimizer(config.optimizer).elementwise:
        return 0
    unsharded = replace(config, deepspeed=replace(config.deepspeed, zero_stage=0))
    needed = sum(estimate_memory(unsharded, ranks, device).values())
    return 0 if needed <= (1 - SPARE_SHARE) * memory_bytes else 1


def estimate_memory(config: TrainConfig, ranks: int, device: str) -> dict[str, int]:
    """Estimate one rank's bytes, by purpose, at the fullest moment of a step on a fused backend.

    The config's precision and ZeRO stage must be resolved.
    """
    model, stage = config.model, int(config.deepspeed.zero_stage)
    micro, accumulation = split_batch(config.batch, ranks)
    width = WIDTHS[config.precision]
    weights = FLOAT * parameter_count(model)
    optimizer = FLOAT * find_optimizer(config.optimizer).count_state(model)
    embedding = FLOAT * model.padded_vocab_size * model.d_model
    activations = _estimate_activations(config, micro, device)

    # The loss holds the logits of one chunk of rows at a time.
    tokens = micro * config.context
    rows = tokens / max(tokens // CHUNK_ROWS[device], 1)
    logits = rows * model.padded_vocab_size * (width + (FLOAT if width < FLOAT and device == "cpu" else 0))
    # Under bf16 there are copies of the weights, and a CPU sums the head's gradient from bf16 products.
    bf16_copies = (weights + embedding * (device == "cpu")) / 2 if width < FLOAT else 0

    # Once the activations are freed, the diagnostics copy the rank's share of the weights.
    diagnosed = weights / ranks if config.diagnostics.every else 0

    if stage == 0:  # The gradients keep one buffer throughout, and the head adds to it in place.
        parts: dict[str, float] = {"weights": weights, "optimizer": optimizer, "gradients": weights}
        parts |= {"activations": max(activations, diagnosed), "working": logits + bf16_copies}
    else:
        gradients = weights if stage == 1 else weights / ranks
        buckets = 2 * FLOAT * BUCKET_ELEMENTS
        if device == "cpu":
            buckets = min(buckets, weights)  # Pages that are never written take no memory.
        after_forward = {
            "gradients": gradients if accumulation > 1 or stage == 3 else 0,
            "activations": activations,
            "working": embedding + max(logits + bf16_copies, embedding),
        }
        # The head's and the embedding's gradients meet last, and are copied once more to be sent.
        after_backward = {
            "gradients": gradients,
            "activations": diagnosed,
            "working": buckets + embedding * (1 if stage == 1 else 2),
        }
        parts = {
            "weights": weights if stage < 3 else weights / ranks + embedding,
            "optimizer": (optimizer + weights) / ranks,  # with ZeRO's own copy of the rank's shard
            **max(after_forward, after_backward, key=lambda moment: sum(moment.values())),
        }
    if config.data.carry_state:  # A micro-batch's new state exists beside its old one.
        parts["carried state"] = carried_state_bytes(config) * (1 / ranks + micro / config.batch.size)
    parts |= {"allocator": ALLOCATOR_SHARE * sum(parts.values()), "runtime": RUNTIME_BYTES[device]}
    return {name: round(size) for name, size in parts.items()}


def carried_state_bytes(config: TrainConfig) -> int:
    """Count the bytes of the states that all ranks together carry from step to step, and save."""
    model = config.model
    if not config.data.carry_state:
        return 0
    scans = len(model.scan_layers) * sum(map(math.prod, state_shapes(scan_shape(model, config.batch.size))))
    others = state_size(model, config.context, set(range(model.n_layers)).difference(model.scan_layers))
    return FLOAT * (scans + config.batch.size * (others or 0))


def _estimate_activations(config: TrainConfig, micro: int, device: str) -> float:
    model = config.model
    blocks = [block_bytes(config, micro, device, layer) for layer in range(model.n_layers)]
    residual = micro * config.context * FLOAT * model.d_model
    if config.activation_checkpointing:
        return (model.n_layers + 4) * residual + 2 * max(blocks)  # One block is rebuilt, and has gradients.
    return sum(blocks) + 4 * residual


def block_bytes(config: TrainConfig, micro: int, device: str, layer: int = 0) -> int:
    """Count the bytes that one block keeps of a micro-batch for the backward pass."""
    model, context = config.model, config.context
    resets = bool(config.data.reset_documents or config.task.name or model.takes_media)
    per_token = block_bytes_per_token(
        model, layer, context=context, width=WIDTHS[config.precision], device=device, resets=resets
    )
    return micro * context * per_token + snapshot_bytes(model, layer, micro, context, device)
