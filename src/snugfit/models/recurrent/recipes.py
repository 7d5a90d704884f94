"""The recurrent families' published sizes, dropout rates and recipes."""

from dataclasses import replace

from snugfit.config.recipe import Recipe
from snugfit.models.head import Head
from snugfit.models.recurrent.body import DropoutRates
from snugfit.models.recurrent.config import Config

SIZES = {"awd-lstm": (1152, 3), "qrnn": (1550, 4), "char-lstm": (1024, 1), "bilstm-crf": (256, 1)}
"""Each family's default hidden size and number of layers."""

_ONE_CYCLE = Recipe(
    schedule="one-cycle", warmup=0.3, betas=(0.8, 0.99), beta_dip=0.125, eps=1e-5, clip=0
)
_LANGUAGE = replace(_ONE_CYCLE, lr=5e-3, batch_size=64, max_length=70, usual_epochs=10)
_CLASSIFIER = replace(_ONE_CYCLE, lr=5e-3, max_length=1400, long="end", usual_epochs=5)
_SGD = Recipe(optimizer="sgd", warmup=0, weight_decay=0)
_CHARACTERS = replace(_SGD, lr=20, clip=0.25, batch_size=100, max_length=250, usual_epochs=10)
TAGGER = replace(_SGD, lr=0.1, clip=5, schedule="plateau", least_lr=1e-4, usual_epochs=150)


def text_recipe(family: str, head: Head, pretrained: Config | None) -> Recipe:
    if family == "char-lstm":
        return _CHARACTERS
    recipe = _LANGUAGE if head.is_lm else _CLASSIFIER
    if family == "qrnn":
        recipe = replace(recipe, clip=0.12)
    if head.is_lm:
        return replace(recipe, lr=2e-3) if pretrained else recipe
    if family == "qrnn":
        smoothing = 0.0 if head.is_regression else 0.1
        recipe = replace(recipe, label_smoothing=smoothing, batch_size=18, usual_epochs=8)
    if not pretrained:
        # Gradual unfreezing only protects pretrained weights, so train all layers at once.
        return recipe
    return replace(
        recipe,
        lr=2e-2,
        stages=(1, 0.5, 0.25, 0.05),
        unfreeze_every=1 / recipe.usual_epochs,
        layer_decay=2.6 ** (-4 / (len(pretrained.sizes) + 1)),
    )


def dropout_rates(config: Config, override: float | None) -> DropoutRates:
    if config.family == "char-lstm":
        return DropoutRates(*[0.1 if override is None else override] * 3)
    if override is not None:
        return DropoutRates(*[override] * len(DropoutRates._fields))
    if config.head.is_lm:
        return DropoutRates(0.1, 0.15, 0.25, 0.02, 0.2)
    return DropoutRates(0.2, 0.15, 0.2, 0.025, 0.25, head=0.1)
