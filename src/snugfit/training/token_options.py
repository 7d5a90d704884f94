"""`--chat-template` and `--add-tokens`, for `train` and `check`."""

from typing import TYPE_CHECKING

from snugfit.config.recipe import Recipe
from snugfit.data.encoders.hub_tokenizer import HubTokenizer
from snugfit.data.encoders.template_fit import check_template_fits
from snugfit.data.encoders.tokenizer import Tokenizer
from snugfit.data.reader import Reader
from snugfit.errors import InputError
from snugfit.models.head import CAUSAL_LM, Head

if TYPE_CHECKING:
    from snugfit.models.spec import BaseModel


def model_and_tokenizer(
    model: "BaseModel",
    head: Head,
    recipe: Recipe,
    max_length: int | None,
    reader: Reader,
    *,
    resuming: bool = False,
) -> tuple["BaseModel", Tokenizer]:
    if recipe.chat_template:
        model = model.with_chat_template(recipe.chat_template)
        if head != CAUSAL_LM or not reader.has_answers:
            raise InputError(
                "--chat-template needs a causal language model, and rows that are chats or prompts "
                "with answers. Leave it out for these."
            )
    if recipe.add_tokens:
        if recipe.freeze and not recipe.lora:
            raise InputError(
                "--freeze would keep the rows of --add-tokens from training. Leave it out, or add "
                "--lora, which trains only the new rows of the embeddings."
            )
        model = model.with_new_tokens(head, recipe.add_tokens, may_be_known=resuming)
    tokenizer = model.tokenizer(head, recipe, max_length, reader.training_texts)
    if recipe.chat_template and isinstance(tokenizer, HubTokenizer):
        check_template_fits(tokenizer, recipe.chat_template)
    return model, tokenizer
