"""CPM-Ant puts a learnt prompt before each row, under ids that lie beyond its vocabulary."""

import pytest
import transformers
from tokenizers.processors import TemplateProcessing

import snugfit
from tests import oracle, tiny

pytestmark = pytest.mark.exhaustive


@pytest.fixture
def base(tmp_path):
    sizes = {"vocab_size": 200, "hidden_size": 32, "dim_head": 8, "dim_ff": 64}
    sizes |= {"num_attention_heads": 4, "num_hidden_layers": 2}
    config = transformers.CpmAntConfig(prompt_types=4, prompt_length=4, segment_types=4, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    # As in its own tokenizer, no row holds the id 0, which its code takes for padding.
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="</s> $A </s>", special_tokens=[("</s>", 2)]
    )
    tokenizer.save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def test_rows_that_the_model_looks_up_by_itself_train(base, tmp_path):
    options = oracle.RECIPE | {"weight_decay": 0, "max_steps": 2, "warmup": 0}
    out = snugfit.train(tiny.rows_for("embed", 12), model=base, out=tmp_path / "out", **options).out
    before, after = (tiny.weights(f)["input_embedding.weight"][200:] for f in (base, out))
    # Stock code uses the third of the four prompts.
    assert (before != after).any(1).nonzero().flatten().tolist() == [8, 9, 10, 11]


def test_it_is_refused_as_a_language_model(base, tmp_path):
    options = oracle.RECIPE | tiny.options_for("causal")
    with pytest.raises(snugfit.InputError, match="cpmant model reads later tokens too"):
        snugfit.train(tiny.rows_for("causal", 8), model=base, out=tmp_path / "out", **options)
