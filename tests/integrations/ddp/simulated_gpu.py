"""Each process has a simulated GPU. DDP and the Trainer cannot exchange its tensors, but we can."""

import torch
import torch.distributed as dist

from snugfit.engine.devices import find_device
from snugfit.integrations.guarded_model import GuardedModel
from snugfit.integrations.model_loss import ModelLoss
from snugfit.integrations.replicas import Replicas
from tests.integrations.ddp import common


def test_weights_and_gradients_pass_through_ram():
    model, rows = common.model_for("bert", "tag"), common.features("tag", 7)
    collate, replicas = common.collator("tag"), Replicas(distributed=True)
    oracle = common.Oracle(model).train([collate(rows)])
    for weight in model.parameters():
        weight.data += dist.get_rank()
    replicas.copy_from_first(list(model.to(find_device("cuda:0").torch).parameters()))
    guarded = GuardedModel(model, None, None, replicas)
    batch = dict(collate(rows[replicas.rank :: replicas.size]))
    with replicas.together(), guarded.contexts.running():
        guarded.gradients.compute(lambda: ModelLoss(guarded).backward([batch], 1.0))
    torch.optim.SGD(model.parameters(), common.RATE).step()
    assert model.device.type != "cpu"
    oracle.check(model.cpu())
