"""Write a checkpoint as a folder for mamba-ssm or for transformers."""

import shutil
from pathlib import Path
from typing import Literal

from trapezia import console
from trapezia.auto_classes import MODEL_AUTO_MAP, TOKENIZER_AUTO_MAP, write_loader
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.tokenizer import Tokenizer
from trapezia.errors import UserError
from trapezia.files import draft_path, publish, read_json, write_json
from trapezia.models import official
from trapezia.models.checkpoint import CONFIG, StoredModel, save_model
from trapezia.models.weights import EMBEDDING, HEAD, PICKLED, save_pickled


def export(
    stored: StoredModel,
    tokenizer: Tokenizer | None,
    out: Path,
    layout: Literal["official", "transformers"],
    recipe: MediaRecipe | None = None,
) -> None:
    """The folder appears whole or not at all, and never in place of one that holds anything."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already. Give --out a new or empty folder.")
    if stored.config.has_own_mixer:
        raise UserError(f"A model with the mixer {stored.config.mixer} has no form but its checkpoint.")
    out = out.resolve()
    draft = draft_path(out)
    draft.mkdir(parents=True)
    try:
        if tokenizer is not None:
            tokenizer.save(draft)
        if layout == "official":
            _write_official(stored, draft)
        else:
            _write_transformers(stored, tokenizer, draft)
        if recipe is not None:
            recipe.save(draft)
            console.warn("transformers gives this model text alone. trapezia's commands also give it media.")
        publish(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_official(stored: StoredModel, folder: Path) -> None:
    config = stored.config
    write_json(folder / CONFIG, official.export_config(config))
    weights = {
        name: weight.clone() for name, weight in official.export_weights(config, stored.weights).items()
    }
    if config.tie_embeddings:
        weights[HEAD] = weights[EMBEDDING]
    save_pickled(weights, folder / PICKLED)
    if config.mixer == "mamba3":
        console.log(
            "To load this, install mamba-ssm from its repository: its 2.3.2.post1 builds no Mamba-3 model."
        )
    if config.mixer == "mamba3" and config.decay_activation != "heavy_tail":
        console.warn(
            f"mamba-ssm will take the decay as heavy_tail, and this model's is {config.decay_activation}."
        )


def _write_transformers(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path) -> None:
    """An ordinary trapezia checkpoint, with what the Auto classes need added."""
    save_model(
        folder,
        stored.config,
        stored.weights,
        step=stored.step,
        tokens=stored.tokens,
        data_order=stored.data_order,
        with_checksum=True,
    )
    write_loader(folder)
    additions = {
        "model_type": "trapezia",
        "architectures": ["TrapeziaForCausalLM"],
        "auto_map": MODEL_AUTO_MAP,
    }
    special, tokens = {}, stored.config.vocab_size
    if tokenizer is not None:
        special = {"eos_token_id": tokenizer.eos_id, "pad_token_id": tokenizer.eos_id}
        tokens = tokenizer.vocab_size
        settings = {"tokenizer_class": "TrapeziaTokenizer", "auto_map": TOKENIZER_AUTO_MAP}
        write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / CONFIG, read_json(folder / CONFIG) | additions | special)
    # The embedding's spare rows are no tokens.
    spare = list(range(tokens, stored.config.padded_vocab_size))
    write_json(folder / "generation_config.json", {**special, "suppress_tokens": spare or None})
