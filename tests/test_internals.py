"""The private names of torch and transformers: that each exists, and that one module uses them."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

from snugfit.system import internals

# A module and the attributes within it, as `pkgutil.resolve_name` takes them.
NAMES = [
    "torch:_foreach_add_",
    "torch:_foreach_copy_",
    "torch:_foreach_norm",
    "torch:_foreach_zero_",
    "torch:_fused_adamw_",
    "torch:_C.DisableTorchFunctionSubclass",
    "torch:_C._cuda_endAllocateToPool",
    "torch:_utils._rebuild_tensor_v2",
    "torch:Tensor._backward_hooks",
    "torch:Tensor._post_accumulate_grad_hooks",
    "torch:Tensor._version",
    "torch:ops.aten._efficient_attention_backward",
    "torch:ops.aten._efficient_attention_forward",
    "torch:ops.aten._flash_attention_backward",
    "torch:ops.aten._flash_attention_forward",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu",
    "torch:ops.aten._scaled_dot_product_flash_attention_for_cpu_backward",
    "torch:ops.mkldnn._is_mkldnn_bf16_supported",
    "torch:ops.mkldnn._is_mkldnn_fp16_supported",
    "torch:ops.mkldnn._linear_pointwise",
    "torch:ops.mkldnn._reorder_linear_weight",
    "torch.nn.modules.batchnorm:_BatchNorm",
    "torch.nn.modules.module:_has_any_global_hook",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._python_dispatch:_disable_current_modes",
    "torch.utils._pytree:tree_flatten",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_unflatten",
    "transformers:AutoModel._model_mapping",
    "transformers:PreTrainedConfig._attn_implementation",
    "transformers:PreTrainedModel._finalize_model_loading",
    "transformers:PreTrainedModel._load_pretrained_model",
    "transformers:PreTrainedConfig._experts_implementation",
    "transformers.integrations.finegrained_fp8:Fp8Dequantize._dequantize_one",
    "transformers.integrations.moe:_default_apply_gate",
    "transformers.models.gpt_oss.modeling_gpt_oss:GptOssExperts._apply_gate",
    "transformers:Trainer._prepare_context_parallel_inputs",
    "transformers:Trainer._prepare_inputs",
    "transformers.conversion_mapping:get_model_conversion_mapping",
    "transformers.core_model_loading:dot_natural_key",
    "transformers.core_model_loading:rename_source_key",
    "transformers.core_model_loading:revert_weight_conversion",
]
# `snugfit.Trainer` overrides these. If one were renamed, the override would silently never run.
OVERRIDDEN = [
    "transformers:Trainer._load_optimizer_and_scheduler",
    "transformers:Trainer._save_checkpoint",
]
# Only an instance has these, so they are looked for in the code that sets them.
SET_BY = {
    "_attn_implementation_internal": "transformers:PreTrainedConfig._attn_implementation.fset",
    "_backward_hooks": "torch:nn.Module.__init__",
    "_backward_pre_hooks": "torch:nn.Module.__init__",
    "_comm_hooks": "torch:nn.parallel.DistributedDataParallel.__init__",
    "_ddp_params_and_buffers_to_ignore": "torch:nn.parallel.DistributedDataParallel.__init__",
    "_forward_hooks": "torch:nn.Module.__init__",
    "_forward_pre_hooks": "torch:nn.Module.__init__",
    "_from_model_config": "transformers:GenerationConfig.__init__",
    "_join_config": "torch.distributed.algorithms:Joinable.__init__",
    "_loss_function": "transformers:PreTrainedModel.loss_function.fset",
    "_original_forward": "accelerate:Accelerator.prepare_model",
    "_original_object_hash": "transformers:GenerationConfig.save_pretrained",
    "_weight_conversions": "transformers.core_model_loading:convert_and_load_state_dict_in_model",
}
UNDOCUMENTED_MODULES = {"conversion_mapping", "core_model_loading"}


def is_private(word):
    return bool(re.fullmatch(r"_[A-Za-z]\w*", word)) or word in UNDOCUMENTED_MODULES


def private_words(text):
    return set(filter(is_private, re.findall(r"\w+", text)))


LISTED = private_words(" ".join([*NAMES, *SET_BY]))


@pytest.mark.parametrize("name", NAMES + OVERRIDDEN)
def test_a_private_name_is_where_it_was(name):
    if "_cuda_" in name and not torch.backends.cuda.is_built():
        pytest.skip("needs a build of torch with CUDA")
    if "mkldnn" in name and not torch.backends.mkldnn.is_available():
        pytest.skip("needs oneDNN")
    try:
        pkgutil.resolve_name(name)
    except (AttributeError, ImportError) as error:
        pytest.fail(f"{name} has moved: {error}")


@pytest.mark.parametrize("name", SET_BY)
def test_a_private_attribute_is_still_set(name):
    source = inspect.getsource(pkgutil.resolve_name(SET_BY[name]))
    assert name in private_words(source), f"{SET_BY[name]} no longer sets {name}"


def test_every_private_name_in_use_is_listed():
    assert private_words(Path(internals.__file__).read_text(encoding="utf-8")) == LISTED


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            text = ast.unparse(node)
            is_ours = text.startswith("self.") and f"{text} = " in source
            listed = node.attr in LISTED and not is_ours
            if listed or text.startswith(("torch.", "transformers.", "aten.", "F.")):
                yield text
        elif isinstance(node, ast.Import | ast.ImportFrom):
            text = ast.unparse(node)
            if re.match(r"\w+ (torch|transformers)\b", text) and private_words(text):
                yield text
        elif isinstance(node, ast.Constant) and node.value in LISTED:
            yield node.value


def test_no_other_module_uses_a_private_name():
    home = Path(internals.__file__)
    uses = [
        f"{path.relative_to(home.parents[1])}: {use}"
        for path in home.parents[1].rglob("*.py")
        if path != home
        for use in private_uses(path.read_text(encoding="utf-8"))
    ]
    assert not uses, "Move these to system/internals.py"
