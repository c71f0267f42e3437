"""The media recipe of a checkpoint, and whether other media mean the same to its model."""

from pathlib import Path

from trapezia.data.media.recipe import RECIPE, MediaRecipe, read_recipe
from trapezia.errors import UserError
from trapezia.models.config import ModelConfig


def stored_recipe(checkpoint: Path, config: ModelConfig) -> MediaRecipe | None:
    """None for a model of text alone."""
    if not config.takes_media:
        return None
    recipe = read_recipe(checkpoint)
    if recipe is None or recipe.pairs != config.media_pairs:
        raise UserError(
            f"{checkpoint / RECIPE} is {'missing' if recipe is None else 'not of this model'}, so nothing "
            "says how its media were made. Copy that file from the data set that it was trained on."
        )
    return recipe


def check_same_media(checkpoint: Path | str, own: MediaRecipe, data: Path | str, given: MediaRecipe) -> None:
    """Budgets, policies and frame rates may differ. The bank and the features may not."""
    if conflict := own.find_conflict(given):
        raise UserError(
            f"The model in {checkpoint} and {data} have different frequency banks or features: {conflict}. "
            f"Prepare the data with the settings in the model's {RECIPE}."
        )
