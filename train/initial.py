"""The model that a run starts from: a new one, or the one that `init_from` names."""

from dataclasses import asdict, replace
from pathlib import Path

from trapezia.data.tokenizer import Tokenizer, has_tokenizer, load_tokenizer
from trapezia.errors import UserError
from trapezia.models.checkpoint import read_config, read_model
from trapezia.models.config import ModelConfig, check_trusted
from trapezia.models.initialise import build_model, start_with_long_memory
from trapezia.models.language_model import LanguageModel
from trapezia.models.loading import assemble, locate
from trapezia.train.config import TrainConfig
from trapezia.train.provenance import FROM_DATA

MEDIA_KEYS = (
    "media_pairs",
    "picture_features",
    "sound_features",
    "readout",
    "media_bias",
    "mass_scales_step",
)


def with_source_model(config: TrainConfig, known: ModelConfig | None = None) -> TrainConfig:
    """Take the model's settings from `init_from`. A resumed run knows them, and its source may be gone."""
    if config.init_from is None:
        return config
    model = known or read_config(locate(config.init_from), trust_code=True)
    # A user who names its mixer in model.mixer has agreed to run it.
    check_trusted(model, config.init_from, config.trust_code or model.mixer == config.model.mixer)
    stated = {
        name: value
        for name, value in asdict(config.model).items()
        if f"model.{name}" in config.stated and (value or name not in FROM_DATA)
    }
    if not model.takes_media:  # so it has learnt nothing that these keys describe
        model = replace(model, **{name: stated[name] for name in MEDIA_KEYS if name in stated})
    for name, value in stated.items():
        if value != (theirs := getattr(model, name)):
            raise UserError(
                f"model.{name} is {value}, and the model in {config.init_from} has {theirs}. "
                "Leave it out: init_from brings the model's settings."
            )
    return replace(config, model=model)


def initial_model(config: TrainConfig, tokenizer: Tokenizer | None, *, resumed: bool) -> LanguageModel:
    if config.init_from is None or resumed:
        model = build_model(config.model, config.seed)
        if config.task.name is not None:
            start_with_long_memory(model, config.task.initial_step, config.task.initial_decay)
    else:
        folder = locate(config.init_from)
        _check_tokenizer(folder, tokenizer)
        stored = read_model(folder, config.model.has_own_mixer, config.allow_edited_mixer)
        if stored.config != config.model:  # the data brings media, whose projections start afresh
            weights = build_model(config.model, config.seed).state_dict() | stored.weights
            stored = replace(stored, config=config.model, weights=weights)
        model = assemble(stored)
    model.backend, model.activation_checkpointing = config.backend, config.activation_checkpointing
    return model


def _check_tokenizer(folder: Path, tokenizer: Tokenizer | None) -> None:
    if (
        tokenizer is not None
        and has_tokenizer(folder)
        and load_tokenizer(folder).fingerprint != tokenizer.fingerprint
    ):
        raise UserError(
            f"The model in {folder} was trained with another tokenizer than the data's, so its ids mean "
            f"other things. Prepare the data with --tokenizer {folder}."
        )
