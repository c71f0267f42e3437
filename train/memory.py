"""The memory that one rank needs, counted from the config."""

from dataclasses import replace
from importlib import import_module
from typing import Literal

import psutil
import torch

from trapezia.kernels.cross_entropy import CHUNK_ROWS
from trapezia.models.attention import MASKED_QUERIES
from trapezia.models.backend import scan_shape
from trapezia.models.costs import parameter_count
from trapezia.models.mamba3 import projection_sizes
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import BUCKET_ELEMENTS, tunes_sharding
from trapezia.train.schedule import split_batch

FLOAT = 4
WIDTHS = {"bf16": 2, "fp32": FLOAT}
# What the process holds beside its tensors. The CPU's figure is measured, and the GPU's assumed.
RUNTIME_BYTES = {"cpu": 0.5 * 2**30, "cuda": 2 * 2**30}
# Freed blocks that the allocator keeps, as a share of the tensors. Fitted to runs on a CPU.
ALLOCATOR_SHARE = 0.2
# Stage 0 is chosen only with this much to spare, since the estimate is rough for some mixers.
SPARE_SHARE = 0.15


def memory_of(device: torch.device, ranks_on_host: int) -> int:
    """The bytes that one rank may use."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // ranks_on_host


def choose_zero_stage(config: TrainConfig, ranks: int, device: str, room: float) -> Literal[0, 1]:
    """Stage 0 sends two thirds of what stage 1 does, so it is taken if it fits in `room` bytes."""
    if tunes_sharding(config.deepspeed.settings):
        return 1
    if ranks == 1:  # Sharding would only add a copy.
        return 0
    whole = replace(config, deepspeed=replace(config.deepspeed, zero_stage=0))
    return 0 if sum(estimate_memory(whole, ranks, device).values()) <= (1 - SPARE_SHARE) * room else 1


def estimate_memory(config: TrainConfig, ranks: int, device: str) -> dict[str, int]:
    """Bytes by purpose at the fullest moment of a step, on a fused back end. No setting is auto."""
    model, stage = config.model, int(config.deepspeed.zero_stage)
    micro, passes = split_batch(config.batch, ranks)
    width = WIDTHS[config.precision]
    weights = FLOAT * parameter_count(model)
    table = FLOAT * model.padded_vocab_size * model.d_model
    gradients = weights if stage == 1 else weights / ranks
    buckets = 2 * FLOAT * BUCKET_ELEMENTS
    if device == "cpu":
        buckets = min(buckets, weights)  # pages that are never written take no memory

    tokens = micro * config.context
    rows = tokens / max(tokens // CHUNK_ROWS[device], 1)
    logits = rows * model.padded_vocab_size * (width + (FLOAT if width < FLOAT and device == "cpu" else 0))
    # Under bf16 there are copies of the weights, and a CPU sums the head's gradient from bf16 products.
    rounded = (weights + table * (device == "cpu")) / 2 if width < FLOAT else 0
    activations = _activations(config, micro, device)
    if stage == 0:  # The gradients have one buffer for good, and the head adds to it in place.
        parts: dict[str, float] = {"weights": weights, "optimizer": 2 * weights, "gradients": weights}
        parts |= {"activations": activations, "working": logits + rounded}
    else:
        after_forward = {
            "gradients": gradients if passes > 1 or stage == 3 else 0,
            "activations": activations,
            "working": table + max(logits + rounded, table),
        }
        # The head's and the embedding's gradients meet last, and are copied once more to be sent.
        after_backward = {
            "gradients": gradients,
            "activations": 0,
            "working": buckets + table * (1 if stage == 1 else 2),
        }
        parts = {
            "weights": weights if stage < 3 else weights / ranks + table,
            "optimizer": 3 * weights / ranks,  # two moments, and ZeRO's own copy of the rank's share
            **max(after_forward, after_backward, key=lambda moment: sum(moment.values())),
        }
    parts |= {"allocator": ALLOCATOR_SHARE * sum(parts.values()), "runtime": RUNTIME_BYTES[device]}
    return {name: round(size) for name, size in parts.items()}


def _activations(config: TrainConfig, micro: int, device: str) -> float:
    model = config.model
    blocks = [block_bytes(config, micro, device, layer) for layer in range(model.n_layers)]
    stream = micro * config.context * FLOAT * model.d_model
    if config.activation_checkpointing:
        return (model.n_layers + 4) * stream + 2 * max(blocks)  # one block is rebuilt, and has gradients
    return sum(blocks) + 4 * stream


def block_bytes(config: TrainConfig, micro: int, device: str, layer: int = 0) -> int:
    """What one block keeps of one pass for the backward pass."""
    model, width = config.model, WIDTHS[config.precision]
    # A norm keeps its fp32 input and its output. Only CUDA's is fused, and keeps nothing in between.
    norm = FLOAT + width + (FLOAT if device == "cpu" else 0)
    per_token = norm * model.d_model
    if model.mlp_width:
        per_token += norm * model.d_model + 4 * width * model.mlp_width
    if model.mixer_of(layer) == "attention":
        return micro * config.context * (per_token + _attention_bytes(config, width))
    per_token += width * (sum(projection_sizes(model)) + model.d_inner)
    if model.mixer == "mamba2":
        per_token += (FLOAT + width) * projection_sizes(model)[1] + (norm + width) * model.d_inner
    else:
        keys = 2 * model.rank * model.n_groups * model.d_state
        per_token += (norm - (FLOAT if width == FLOAT else 0)) * keys
        per_token += FLOAT * (7 * model.n_heads + 2 * model.rotary_pairs)
        if model.out_norm:
            per_token += 6 * FLOAT * model.rank * model.d_inner
    kernels = import_module(f"trapezia.kernels.{'triton' if device == 'cuda' else 'cpu'}.backend")
    snapshots = FLOAT * kernels.snapshot_size(scan_shape(model, micro, config.context))
    return micro * config.context * per_token + snapshots


def _attention_bytes(config: TrainConfig, width: int) -> int:
    """For one token: q, k, v and the output; with resets also its row of the masks, and the joined output."""
    model, context = config.model, config.context
    kept = width * 4 * model.d_model
    if config.data.reset_documents or config.task.name or model.takes_media:
        kept += width * (context + min(context, MASKED_QUERIES)) // 2 + FLOAT * 4 * model.attention_pairs
        kept += width * model.d_model if context > MASKED_QUERIES else 0
    return kept
