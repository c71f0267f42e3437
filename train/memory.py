"""The memory that one rank needs, counted from the config."""

from importlib import import_module

from trapezia.kernels.cross_entropy import CHUNK_ROWS
from trapezia.models.attention import MASKED_QUERIES
from trapezia.models.backend import scan_shape
from trapezia.models.costs import parameter_count, projection_sizes
from trapezia.train.config import TrainConfig
from trapezia.train.deepspeed_settings import BUCKET_ELEMENTS
from trapezia.train.schedule import split_batch

FLOAT = 4
WIDTHS = {"bf16": 2, "fp32": FLOAT}
# What the process holds beside its tensors. The CPU's figure is measured, and the GPU's assumed.
RUNTIME_BYTES = {"cpu": 0.5 * 2**30, "cuda": 2 * 2**30}
# Freed blocks that the allocator keeps, as a share of the tensors. Fitted to runs on a CPU.
ALLOCATOR_SHARE = 0.2


def estimate_memory(config: TrainConfig, ranks: int, device: str) -> dict[str, int]:
    """Bytes by purpose at the fullest moment of a step, on a fused back end. `precision` is not auto."""
    model, stage = config.model, config.deepspeed.zero_stage
    micro, passes = split_batch(config.batch, ranks)
    width = WIDTHS[config.precision]
    weights = FLOAT * parameter_count(model)
    table = FLOAT * model.padded_vocab_size * model.d_model
    gradients = weights if stage == 1 else weights / ranks
    buckets = 2 * FLOAT * BUCKET_ELEMENTS
    if device == "cpu":
        buckets = min(buckets, weights)  # pages that are never written take no memory

    tokens = micro * config.data.context
    rows = tokens / max(tokens // CHUNK_ROWS[device], 1)
    logits = rows * model.padded_vocab_size * (width + (FLOAT if width < FLOAT and device == "cpu" else 0))
    # Under bf16 there are copies of the weights, and the head's gradient is summed from bf16 products.
    rounded = (weights + table) / 2 if width < FLOAT else 0
    after_forward = {
        "gradients": gradients if passes > 1 or stage == 3 else 0,
        "activations": _activations(config, micro, device),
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
    stream = micro * config.data.context * FLOAT * model.d_model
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
        return micro * config.data.context * (per_token + _attention_bytes(config, width))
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
    snapshots = FLOAT * kernels.snapshot_size(scan_shape(model, micro, config.data.context))
    return micro * config.data.context * per_token + snapshots


def _attention_bytes(config: TrainConfig, width: int) -> int:
    """For one token: q, k, v and the output; with resets also its row of the masks, and the joined output."""
    model, context = config.model, config.data.context
    kept = width * 4 * model.d_model
    if config.data.reset_documents or config.task.name or model.takes_media:
        kept += width * (context + min(context, MASKED_QUERIES)) // 2 + FLOAT * 4 * model.attention_pairs
        kept += width * model.d_model if context > MASKED_QUERIES else 0
    return kept
