"""From the options that a user gave to a run's recipe and its whole settings."""

from sennit.data.errors import DataError
from sennit.unsup.fit.autoencoder_recipes import AUTOENCODERS
from sennit.unsup.fit.datasets import Sampler
from sennit.unsup.fit.dictionary_recipes import DICTIONARIES
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Options, Settings
from sennit.unsup.fit.starting import StartedRecipe

RECIPES = AUTOENCODERS | DICTIONARIES
DEFAULT_MODEL = "tied"


def recipe_for(given: Options) -> Recipe:
    """The recipe of the `model` among these options."""
    model = given.get("model", DEFAULT_MODEL)
    if model not in RECIPES:
        raise ValueError(f"There is no model {model!r}. Choose one of {', '.join(RECIPES)}.")
    return RECIPES[model]


def choose(given: Options, sampler: Sampler) -> tuple[Recipe, Settings]:
    """The recipe and the whole settings. An option that would have no effect is an error."""
    started = StartedRecipe(given, sampler) if "start" in given else None
    given = {"model": sampler.defaults.get("model", DEFAULT_MODEL), **given, **(started.settings if started else {})}
    recipe, model = started or recipe_for(given), given["model"]
    if sampler.kind == "stream" and model not in AUTOENCODERS:
        raise ValueError(f"A stream of activations trains an autoencoder: `model=` {', '.join(AUTOENCODERS)}.")
    for name in given:
        sampler.require_use_for(name)
        owners = [other for other in RECIPES if name in RECIPES[other].own_options]
        if owners and model not in owners:
            raise ValueError(f"`{name}=` is for `model=` {' or '.join(owners)}, not {model}.")
    is_raw = given.get("preprocess") is False
    if is_raw and (given.get("whiten") or given.get("standardize") or given.get("missing")):
        raise ValueError("`preprocess=False` leaves no room for `whiten=True`, `standardize=True` or `missing=True`.")
    if sampler.kind in ("matrix", "table") and sampler.width == 1 and not (is_raw or sampler.target_width()):
        raise DataError(
            f"{sampler.name} has one column, so a row has no shape to learn. For the shapes that recur in a signal, "
            "train with `model='conv-psd'` `kernel=64`, or another number of rows that a shape may span."
        )
    defaults = {"data": [], "seed": 0, **recipe.defaults_for(sampler, given), **sampler.defaults}
    if is_raw:
        defaults["standardize"] = None
    options = {name: value for name, value in {**defaults, **given}.items() if name not in sampler.foreign_options}
    settings = Settings(**options)
    recipe.require_sound(settings)
    return recipe, settings
