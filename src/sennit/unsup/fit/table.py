"""The table from `--model` to its recipe, and from the options that a user gave to a run's settings."""

from sennit.unsup.fit.autoencoders import TiedRecipe
from sennit.unsup.fit.datasets import Sampler
from sennit.unsup.fit.dictionaries import ConvPSDRecipe, DictionaryRecipe, PSDRecipe
from sennit.unsup.fit.recipe import Recipe
from sennit.unsup.fit.settings import Options, Settings, flag
from sennit.unsup.fit.sparsified import BatchTopKRecipe, GatedRecipe, JumpReLURecipe, TopKRecipe

RECIPES: dict[str, Recipe] = {
    "tied": TiedRecipe(),
    "topk": TopKRecipe(),
    "batch-topk": BatchTopKRecipe(),
    "jumprelu": JumpReLURecipe(),
    "gated": GatedRecipe(),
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
    settings = Settings(**options)  # type: ignore[arg-type]
    if settings.rows and recipe.atoms_per_feature and "atoms" not in given:
        settings = settings.replace(atoms=recipe.atoms_per_feature * sampler.sample_shape(settings)[0])
    return recipe, recipe.completed(settings)


def require_whole_transcoder(given: Options) -> None:
    """Refuse a transcoder's options unless they come with those that they need."""
    if "skip" in given and "target" not in given:
        raise ValueError("--skip is for a transcoder, and needs --target. An autoencoder's would copy its input.")
    needs_more_targets = "target" in given and "validation" in given
    if needs_more_targets and "validation_target" not in given:
        raise ValueError("With --target, --validation needs targets of its own. Give them with --validation-target.")
    if "validation_target" in given and not needs_more_targets:
        raise ValueError("--validation-target needs both --target and --validation.")
