import numpy as np
import pytest
import torch
import transformers

import snugfit
from snugfit.engine.microbatch import MemorySettings
from snugfit.models.sampling import Sampler


def test_tokens_are_drawn_from_transformers_distribution():
    logits, rows = torch.tensor([[0.5, 2.0, -1.0, 1.5, 0.0]]), 3000
    warped = transformers.TopPLogitsWarper(0.85)(None, logits / 1.5)
    sampler = Sampler(1.5, 0.85, [np.random.default_rng(row) for row in range(rows)])
    counts = sampler(logits.expand(rows, -1)).argmax(1).bincount(minlength=5)
    assert (counts / rows).tolist() == pytest.approx(warped.softmax(1)[0].tolist(), abs=0.03)
    assert counts[2] == 0


def test_a_sample_depends_on_the_seed_and_not_on_the_budget(model_folder, force_settings):
    def completions(tokens, **options):
        force_settings(MemorySettings(tokens))
        model = snugfit.load(
            model_folder("llama", "causal"), max_new_tokens=6, precision="fp32", **options
        )
        return [answer.completion for answer in model.predict(["w1 w2", "w1 w2", "w3 w4 w5"])]

    sampled = completions(2048, temperature=1.2, top_p=0.95)
    assert sampled[0] != sampled[1] and completions(1, temperature=1.2, top_p=0.95) == sampled
    assert completions(2048, temperature=1.2, top_p=0.95, seed=1) != sampled
    assert completions(2048, temperature=0) == completions(2048, top_p=1e-6) == completions(2048)


def test_a_classifier_refuses_to_sample(model_folder):
    with pytest.raises(snugfit.InputError, match="--temperature applies only"):
        snugfit.load(model_folder(), temperature=0.7)
