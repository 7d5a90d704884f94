"""The simulated flash and efficient kernels compute what CUDA's do, faults included."""

import itertools

import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.gpu


def flash(query, key, value, edges, most, dropout=0.0, causal=False, window=None):
    arguments = query, key, value, *edges, most, most, dropout, causal, False
    left = window and window - 1
    return torch.ops.aten._flash_attention_forward(*arguments, window_size_left=left)[0]


def efficient(query, key, value, edges, most, dropout=0.0, causal=False, window=None):
    arguments = query[None], key[None], value[None], None, *edges, most, most, dropout, int(causal)
    return torch.ops.aten._efficient_attention_forward(*arguments, True, window_size=window)[0][0]


@pytest.fixture(params=[flash, efficient])
def kernel(request, simulator):
    simulator.capability = 8, 0
    return request.param


def heads(simulator, tokens=9, count=2, size=8, dtype=torch.float16):
    return torch.randn(tokens, count, size).to(simulator.device, dtype).requires_grad_()


def edges(simulator, queries=(0, 4, 4, 9), keys=None, dtype=torch.int32):
    return [
        torch.tensor(e, dtype=dtype, device=simulator.device) for e in (queries, keys or queries)
    ]


def agreement(kernel, parts, edges, causal=False, window=None):
    """Whether the output, and whether the gradients, are those of plain attention on each row."""
    copies = [part.detach().cpu().float().requires_grad_() for part in parts]
    rows = []
    for q, k in zip(*(itertools.pairwise(e.tolist()) for e in edges), strict=True):
        seen = torch.ones(q[1] - q[0], k[1] - k[0], dtype=torch.bool)
        seen = seen.tril().triu(1 - (window or 99)) if causal else seen
        row = [t[slice(*span)].transpose(0, 1) for t, span in zip(copies, (q, k, k), strict=True)]
        rows.append(F.scaled_dot_product_attention(*row, seen, enable_gqa=True).transpose(0, 1))
    expected, found = torch.cat(rows), kernel(*parts, edges, 6, causal=causal, window=window)
    expected.square().sum().backward(), found.square().sum().backward()

    def close(there, here):
        return torch.allclose(there.cpu().float(), here, atol=0.03)

    pairs = zip(parts, copies, strict=True)
    return close(found, expected), all(close(there.grad, here.grad) for there, here in pairs)


@pytest.mark.parametrize(("causal", "keys"), [(False, None), (True, None), (False, (0, 6, 6, 9))])
def test_each_row_attends_to_itself(simulator, kernel, causal, keys):
    parts = [heads(simulator) for _ in range(3)]
    assert agreement(kernel, parts, edges(simulator, keys=keys), causal) == (True, True)


def test_autograd_gives_the_window_only_to_flashs_backward(simulator, kernel):
    parts = [heads(simulator) for _ in range(3)]
    assert agreement(kernel, parts, edges(simulator), True, 2) == (True, kernel is flash)


def test_only_flash_takes_grouped_keys(simulator):
    simulator.capability = 8, 0
    parts = [heads(simulator, count=count) for count in (4, 2, 2)]
    assert agreement(flash, parts, edges(simulator)) == (True, True)
    with pytest.raises(RuntimeError, match="size"):
        efficient(*parts, edges(simulator), 6)


def test_only_flashs_backward_repeats_the_dropout_of_every_row(simulator, kernel):
    query, value = heads(simulator), heads(simulator)
    output = kernel(query, query, value, edges(simulator), 6, dropout=0.5)
    output.square().sum().backward()
    # The output is linear in the values, so these are equal when both passes drop the same weights.
    sums = (value.grad * value).sum((0, 2)), 2 * output.square().sum((0, 2))
    assert torch.allclose(*sums, rtol=0.01) == (kernel is flash)
    assert not torch.equal(output, kernel(query, query, value, edges(simulator), 6, dropout=0.5))


def test_a_token_in_no_row_gets_nan(simulator, kernel):
    part = heads(simulator)
    output = kernel(part, part, part, edges(simulator, (0, 4, 8)), 6)
    output[:8].sum().backward()
    for values in (output, part.grad):
        assert values.isnan().flatten(1).any(1).tolist() == [False] * 8 + [True]


def test_bad_rows_and_layouts_are_refused(simulator, kernel):
    good = heads(simulator)
    for part, rows, most, message in (
        (good, edges(simulator), 4, "longer than max_q"),
        (good, edges(simulator, dtype=torch.int64), 6, "int32"),
        (good, [e.cpu() for e in edges(simulator)], 6, "same device"),
        (heads(simulator, size=16)[..., ::2], edges(simulator), 6, "contiguous last"),
        (heads(simulator, size=12), edges(simulator), 6, "multiple of 8|aligned"),
    ):
        with pytest.raises((RuntimeError, AssertionError), match=message):
            kernel(part, part, part, rows, most)


def test_turing_has_only_the_efficient_kernel_and_no_brain_floats(simulator):
    simulator.capability = 7, 5
    part, brain = heads(simulator), heads(simulator, dtype=torch.bfloat16)
    for call, message in (
        (lambda: flash(part, part, part, edges(simulator), 6), "Ampere"),
        (lambda: efficient(brain, brain, brain, edges(simulator), 6), "no kernel"),
        (lambda: efficient(part, part, part, edges(simulator), 6, window=2), "custom_mask_type"),
        (lambda: efficient(part, part, part, edges(simulator), 10).sum().backward(), "max_seqlen"),
    ):
        with pytest.raises(RuntimeError, match=message):
            call()
