"""A checkpoint is saved with all its tensors: towers, experts, and layers that nothing runs."""

import peft
import pytest
import torch
from safetensors.torch import save_file

import snugfit
from snugfit.engine.microbatch import MemorySettings
from tests import families, oracle, tiny
from tests.sampling import exhaustive

ROWS = tiny.rows_for("causal", 8, longest=12)
IDS = torch.tensor([[0, 9, 13, 15, 14, 7, 2]])
OPTIONS = oracle.RECIPE | tiny.options_for("causal") | {"max_steps": 2, "warmup": 0, "lr": 0.01}
STREAMED = MemorySettings(64, optimizer_state="disk", offloaded=10**6)
UNUSED = "mtp.fc.weight", "model.layers.61.mlp.experts.0.up_proj.weight"


def is_carried(key):
    return key in UNUSED or any(word in key for word in ("vis", "multi_modal"))


def saved_base(family, folder):
    families.save(family, folder, torch.bfloat16)
    unused = {key: torch.randn(3, 5).half() for key in UNUSED}
    save_file(tiny.weights(folder) | unused, folder / "model.safetensors")
    (folder / "preprocessor_config.json").write_text('{"image_processor_type": "Any"}')
    return folder


@pytest.mark.checks_folder
@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("gemma3", 4),
        ("qwen3_5_moe", 0),
        *exhaustive(("gemma3", 0), ("qwen3_5_moe", 4)),
        *exhaustive(
            *(
                (family, lora)
                for family in (*families.WRAPPERS, "mixtral", "gpt_oss", "nemotron_h")
                for lora in (0, 4)
                if family not in ("gemma3", "qwen3_5_moe")
            )
        ),
    ],
)
def test_the_saved_folder_is_whole(tmp_path, force_settings, family, lora):
    base, out = saved_base(family, tmp_path / "base"), tmp_path / "out"
    force_settings(STREAMED)
    snugfit.train(ROWS, model=base, out=out, **OPTIONS, **{"lora": lora} if lora else {})
    before, after = tiny.weights(base), tiny.weights(out)
    assert {k: t.shape for k, t in after.items()} == {k: t.shape for k, t in before.items()}
    for key in filter(is_carried, before):
        assert after[key].dtype == before[key].dtype and torch.equal(after[key], before[key])
    if family in families.WRAPPERS:
        name = "preprocessor_config.json"
        assert (out / name).read_bytes() == (base / name).read_bytes()

    start, found = families.load(family, base), families.load(family, out)(IDS).logits
    untrained = start(IDS).logits
    assert (found - untrained).norm() > 0.01 * untrained.norm()
    if lora:
        adapted = peft.PeftModel.from_pretrained(start, out / "adapter")
        assert not any(is_carried(n) and "lora_" in n for n, _ in adapted.named_parameters())
        assert (found - adapted(IDS).logits).norm() < 0.1 * (found - untrained).norm()
