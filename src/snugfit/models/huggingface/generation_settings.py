"""A model's generation settings: where they are read from, which apply, and which are saved.

A setting that transformers acts on is refused unless it is listed here. A key that transformers
does not know changes nothing, and is saved again as it was.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import transformers

from snugfit.errors import InputError, listing
from snugfit.models.huggingface.hub import loading_from
from snugfit.models.spec import SourcesAndTargets, TrainingSetup
from snugfit.system import internals

_LENGTHS = ("min_length", "min_new_tokens", "length_penalty", "exponential_decay_length_penalty")
_APPLIED = (
    *_LENGTHS,
    *("max_length", "max_new_tokens", "num_beams", "early_stopping", "renormalize_logits"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("forced_bos_token_id", "forced_eos_token_id", "sequence_bias"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("repetition_penalty", "no_repeat_ngram_size"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
)
"""By the stock `generate`."""
_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "top_h", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "num_return_sequences"),
)
"""snugfit samples only when `predict` is asked to, and then by its own options."""
_SAME_TEXT = (
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "remove_invalid_values"),
    *("use_mtp", "prompt_lookup_num_tokens", "max_matching_ngram_size", "speculation_type"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
)
"""These choose how a text is computed and returned. The plan decides that instead."""
_OFF_AT_ONE = ("num_beam_groups", "guidance_scale")
# Older releases of transformers wrote this default into configs, so no one chose it.
_DEFAULT_MAX_LENGTH = 20


def read(config: Any, name: str, adapter: str | None = None) -> Any:
    """As transformers finds them: in generation_config.json, or without one in config.json."""
    with loading_from(name):
        for source in filter(None, (adapter, name)):
            with suppress(OSError):
                return transformers.GenerationConfig.from_pretrained(source)
        # The config object has dropped them, so they are read from its file.
        in_file, _ = transformers.PreTrainedConfig.get_config_dict(name)
        given = {key: value for key, value in in_file.items() if value is not None}
        return transformers.GenerationConfig.from_model_config(config.to_dict() | given)


def max_new_tokens(settings: Any) -> int | None:
    """Of an encoder-decoder, whose `max_length` counts the decoder's start token."""
    is_chosen = settings.max_length not in (None, _DEFAULT_MAX_LENGTH)
    return settings.max_new_tokens or (settings.max_length - 1 if is_chosen else None)


def not_applied(settings: Any) -> list[str]:
    """The settings that transformers would act on, but that are switched off to generate."""
    known = transformers.GenerationConfig().to_dict().keys() - {"transformers_version", *_APPLIED}
    values = {name: getattr(settings, name, None) for name in sorted(known) if name[0] != "_"}
    return [
        name for name, value in values.items() if value and (value != 1 or name not in _OFF_AT_ONE)
    ]


def refuse_unlisted(settings: Any, model: str) -> None:
    if unlisted := [name for name in not_applied(settings) if name not in _SAMPLING + _SAME_TEXT]:
        raise InputError(
            f"{model} has generation settings that snugfit cannot apply: {listing(unlisted)}. In a "
            "copy of the model, remove them from generation_config.json, or else from config.json."
        )


def see_padding(settings: Any, *, continues_prompt: bool) -> bool:
    """Whether a setting counts a prompt's padding, so that other rows would change its text."""
    if settings.encoder_no_repeat_ngram_size or (settings.encoder_repetition_penalty or 1) != 1:
        return True
    counts_prompt = settings.min_length or settings.no_repeat_ngram_size
    return continues_prompt and bool(counts_prompt or settings.forced_bos_token_id is not None)


def adapt(settings: Any, config: Any, training: TrainingSetup) -> None:
    """Change them, and `config`, to what the trained model is validated and saved with."""
    known = settings.eos_token_id
    known = [known] if isinstance(known, int) else known or []
    if not set(training.stop_ids) <= set(known):
        settings.eos_token_id = list(dict.fromkeys([*known, *training.stop_ids]))
    if training.examples:
        # Pipelines of transformers 4 would put these lengths and prefixes over all the others.
        if getattr(config, "task_specific_params", None):
            config.task_specific_params = None
        _follow_lengths(settings, [len(target) for _, target in training.examples()])
        _allow_targets(settings, training.examples)
        # From here on, the saved model's own `generate` writes what `predict` does.
        recipe = training.recipe
        settings.max_new_tokens, settings.max_length = recipe.max_target_length, None
        settings.num_beams = recipe.beams
        unused = ("early_stopping", "length_penalty") if recipe.beams == 1 else ()
        _unset(settings, [*_SAMPLING, *unused])
        if (start := getattr(config, "decoder_start_token_id", None)) is not None:
            # Training starts the decoder with this one.
            settings.decoder_start_token_id = start
    internals.save_as_they_are(settings)


def _unset(settings: Any, names: Sequence[str]) -> None:
    for name in names:
        if hasattr(settings, name):
            setattr(settings, name, None)


def _follow_lengths(settings: Any, lengths: list[int]) -> None:
    """`lengths` count a target's end token. So does `min_length`, but not `min_new_tokens`."""
    least = max(settings.min_length or 0, (settings.min_new_tokens or 0) + 1)
    if not least <= np.median(lengths) <= (max_new_tokens(settings) or np.inf):
        # They were tuned together, for texts of another length.
        _unset(settings, _LENGTHS)
    settings.min_length = settings.min_length and min(settings.min_length, *lengths)
    settings.min_new_tokens = settings.min_new_tokens and min(
        settings.min_new_tokens, min(lengths) - 1
    )


def _allow_targets(settings: Any, examples: SourcesAndTargets) -> None:
    """Lift each ban on tokens that a target has, and each other rule that most targets break.

    A rule against repeats can improve a model's texts even though a few targets break it.
    """
    own, copied = settings.no_repeat_ngram_size, settings.encoder_no_repeat_ngram_size
    first, rows = settings.forced_bos_token_id, 0
    broken = dict.fromkeys(
        ("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "forced_bos_token_id"), 0
    )
    for source, target in examples():
        rows += 1
        if own:
            broken["no_repeat_ngram_size"] += len(_ngrams(target, own)) <= len(target) - own
        if copied:
            shared = _ngrams(source, copied) & _ngrams(target, copied)
            broken["encoder_no_repeat_ngram_size"] += bool(shared)
        broken["forced_bos_token_id"] += first is not None and target[0] != first
        if bans := settings.bad_words_ids:
            used = set().union(*(_ngrams(target, size) for size in set(map(len, bans))))
            settings.bad_words_ids = [ban for ban in bans if tuple(ban) not in used] or None
        start = 1 if first is None else 2
        for name, ids in ("suppress_tokens", target), ("begin_suppress_tokens", target[:start]):
            if bans := getattr(settings, name):
                setattr(settings, name, [ban for ban in bans if ban not in ids] or None)
    _unset(settings, [name for name, count in broken.items() if 2 * count > rows])


def _ngrams(ids: list[int], size: int) -> set[tuple[int, ...]]:
    return {tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)}
