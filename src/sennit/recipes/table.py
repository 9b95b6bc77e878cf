"""The table from `--model` to its recipe, and from the options that a user gave to a run's settings."""

from sennit.recipes.autoencoders import TiedRecipe, TopKRecipe
from sennit.recipes.datasets import Sampler
from sennit.recipes.dictionaries import ConvPSDRecipe, DictionaryRecipe, PSDRecipe
from sennit.recipes.recipe import Recipe
from sennit.recipes.settings import Options, Settings, flag

RECIPES: dict[str, Recipe] = {
    "tied": TiedRecipe(),
    "topk": TopKRecipe(),
    "dictionary": DictionaryRecipe(),
    "psd": PSDRecipe(),
    "conv-psd": ConvPSDRecipe(),
}
DEFAULT_MODEL = "tied"


def choose(given: Options, sampler: Sampler) -> tuple[Recipe, Settings]:
    """The recipe and the whole settings. An option that would have no effect is an error."""
    model = str(given.get("model", DEFAULT_MODEL))
    recipe = RECIPES[model]
    for name in given:
        sampler.require_use_for(name)
        owners = [other for other in RECIPES if name in RECIPES[other].own_options]
        if owners and model not in owners:
            raise ValueError(f"{flag(name)} is for --model {' or '.join(owners)}, not {model}.")
    if recipe.needs_images:
        sampler.require_use_for("patch", wanted_by=f"--model {model}")
    defaults = {"model": model, "data": [], "seed": 0, **recipe.defaults, **sampler.defaults}
    options = {name: value for name, value in {**defaults, **given}.items() if name not in sampler.foreign_options}
    return recipe, recipe.completed(Settings(**options))  # type: ignore[arg-type]
