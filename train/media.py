"""What a run takes from its media: the sizes of the model's media weights, and the recipe to keep."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from trapezia.data.media.recipe import MediaRecipe
from trapezia.errors import UserError
from trapezia.eval.subject import check_same_media, stored_recipe
from trapezia.models.checkpoint import read_config
from trapezia.models.loading import locate
from trapezia.train.config import TrainConfig
from trapezia.train.feed import Feed


def with_media(config: TrainConfig, feed: Feed) -> TrainConfig:
    """The config, with a model that takes the feed's media."""
    model = config.model
    if feed.recipe is None:
        if model.takes_media and config.init_from is None:
            raise UserError(
                "model.picture_features or model.sound_features is set, and the data holds no media. "
                "Set them to 0 to follow the data."
            )
        return config
    needed: dict[str, Any] = {
        "media_pairs": feed.recipe.pairs,
        "picture_features": feed.picture_features,
        "sound_features": feed.sound_features,
    }
    for name, size in needed.items():
        if size and getattr(model, name) not in (0, size):
            advice = (
                f"Prepare the data with the frequency bank and the features of {config.init_from}"
                if config.init_from and f"model.{name}" not in config.stated
                else "Set it to 0 to follow the data"
            )
            raise UserError(f"model.{name} is {getattr(model, name):,}, and the data has {size:,}. {advice}.")
    try:
        return replace(config, model=replace(model, **{name: size for name, size in needed.items() if size}))
    except UserError as error:
        # The model's own advice is to change its shape, which init_from has fixed.
        cause = f"{str(error).split('. ')[0]} in {config.init_from}." if config.init_from else str(error)
        raise UserError(
            f"{cause} The data's --media.time_pairs and twice its --media.space_pairs add up to "
            f"{feed.recipe.pairs}; data that is prepared with fewer needs fewer pairs."
        ) from error


def recipe_for(config: TrainConfig, feed: Feed, resumed: Path | None) -> MediaRecipe | None:
    """The recipe to save: the data's, or on text alone that of the weights that the run starts from."""
    source = resumed or (locate(config.init_from) if config.init_from else None)
    if source is None or not config.model.takes_media:
        return feed.recipe
    own = stored_recipe(source, config.model if resumed else read_config(source, config.model.has_own_mixer))
    if own is None and feed.recipe is None:
        raise UserError(f"Neither {source} nor the data has media. Leave the model's media features out.")
    if own and feed.recipe:
        check_same_media(source, own, config.data.path or "data.mix", feed.recipe)
    return feed.recipe or own
