import pytest
import torch

from snugfit.engine.regions import new_regions
from snugfit.engine.stored import StoredGradient, StoredWeight
from snugfit.engine.streamer import Streamer
from snugfit.engine.weight import weight_of
from snugfit.models.experts import Experts, expert_weights, swap_experts
from tests import families

CPU = torch.device("cpu")


def experts_of(family):
    return next(m for m in families.model(family).modules() if expert_weights(m))


def offload(parameter):
    values, streamer = parameter.detach().flatten(), Streamer(CPU, 2**12, 4)
    own, of_gradient = new_regions("disk", [values.nbytes] * 2, CPU)
    stored = StoredWeight(parameter.shape, torch.float32, own, "disk", streamer)
    stored.fill(lambda start, stop: values[start:stop])
    stored.attach(parameter)
    stored.gradient = StoredGradient(parameter.shape, of_gradient, streamer)


def gradient_of(parameter):
    if (weight := weight_of(parameter)).is_resident:
        return parameter.grad
    return torch.cat([weight.gradient.read(s).clone() for s in weight.spans]).view_as(parameter)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "nemotron_h", "llama4"])
def test_experts_have_the_stock_gradient(family, streamed, small_tiles):
    stock, ours = experts_of(family), experts_of(family)
    swap_experts(ours)
    for parameter in ours.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for parameter in expert_weights(ours).values() if streamed else ():
        offload(parameter)
    found = []
    for module in (stock, ours):
        hidden = torch.randn(12, 32, generator=torch.manual_seed(0)).requires_grad_()
        # No token chooses expert 1.
        scores = torch.randn(12, 4).index_fill(1, torch.tensor(1), -9).requires_grad_()
        output = module(hidden) if family == "llama4" else module(hidden, *scores.topk(2)[::-1])
        (output * torch.randn_like(output)).sum().add(scores.sum()).backward()
        gradients = {name: gradient_of(p) for name, p in module.named_parameters()}
        found.append(gradients | {"output": output.detach(), "x": hidden.grad, "s": scores.grad})
    assert isinstance(ours, Experts)
    torch.testing.assert_close(found[1], found[0], rtol=1e-4, atol=1e-4)


def test_experts_that_compute_something_else_keep_their_own_code():
    experts = experts_of("mixtral")

    class Doubled(type(experts)):
        def forward(self, *inputs):
            return 2 * super().forward(*inputs)

    experts.__class__ = Doubled
    swap_experts(experts)
    assert type(experts) is Doubled
