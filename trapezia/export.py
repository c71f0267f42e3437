"""Write a checkpoint as a folder for mamba-ssm or for transformers."""

import shutil
from pathlib import Path
from typing import Literal, get_args

from trapezia import console
from trapezia.auto_classes import MODEL_AUTO_MAP, TOKENIZER_AUTO_MAP, write_loader
from trapezia.data.media.recipe import MediaRecipe
from trapezia.data.tokenizer import Tokenizer, has_tokenizer
from trapezia.errors import UserError
from trapezia.eval.subject import choose_tokenizer, read_checkpoint_recipe
from trapezia.files import draft_path, publish, read_json, write_json
from trapezia.models import official
from trapezia.models.checkpoint import CONFIG, StoredModel, read_config, read_model, save_model
from trapezia.models.loading import locate
from trapezia.models.weights import EMBEDDING, HEAD, PICKLED, save_pickled

Format = Literal["official", "transformers"]


def export(
    checkpoint: str | Path,
    out: str | Path,
    format: Format = "official",
    *,
    tokenizer: str | None = None,
    allow_softplus: bool = False,
) -> Path:
    """Export a run's latest checkpoint, a checkpoint, an official folder or a hub id, and return `out`.

    `out` must be a new or empty folder, and appears whole or not at all. `tokenizer` names one for a
    checkpoint that holds none. `allow_softplus` is for a mamba-ssm whose decay activation is softplus.
    """
    if format not in get_args(Format):
        raise UserError(f"'{format}' is not a format.", f"Choose from: {', '.join(get_args(Format))}.")
    folder, out = locate(checkpoint), Path(out).expanduser()
    # Reading the config imports nothing, so it needs no trust.
    if (config := read_config(folder, trust_code=True)).has_own_mixer:
        raise UserError(
            f"A model with the mixer {config.mixer} has no form but its checkpoint.",
            "Load it with trapezia.load, or add the mixer to the table in models/mixer.py.",
        )
    if format == "official" and not allow_softplus:
        official.check_decay_activation(config)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists already.", "Give --out a new or empty folder.")
    stored, loaded = read_model(folder), None
    if tokenizer or has_tokenizer(folder):
        loaded = choose_tokenizer(folder, config, tokenizer, str(checkpoint))
    else:
        console.warn(f"{checkpoint} holds no tokenizer, so neither will {out}. --tokenizer adds one.")
    _write_folder(stored, loaded, read_checkpoint_recipe(folder, config), out, format)
    return out


def _write_folder(
    stored: StoredModel, tokenizer: Tokenizer | None, recipe: MediaRecipe | None, out: Path, format: Format
) -> None:
    out = out.resolve()
    draft = draft_path(out)
    draft.mkdir(parents=True)
    try:
        if tokenizer is not None:
            tokenizer.save(draft)
        if format == "official":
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
    official.explain_loading(config)


def _write_transformers(stored: StoredModel, tokenizer: Tokenizer | None, folder: Path) -> None:
    """Write an ordinary trapezia checkpoint, with what the Auto classes need added."""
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
    # The embedding's spare rows are not tokens.
    spare = list(range(tokens, stored.config.padded_vocab_size))
    write_json(folder / "generation_config.json", {**special, "suppress_tokens": spare or None})
