"""`Guard` and `Trainer` with the model on a GPU, against plain runs on the CPU."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import snugfit
from snugfit.engine.devices import Cuda, find_device
from snugfit.engine.planner import Planner
from snugfit.integrations.model_memory import ModelMemory
from tests import oracle, tiny
from tests.integrations.test_trainer import SETTINGS, features, weights_of, without_dropout

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def tight(monkeypatch):
    """Small micro-batches, no kept activations, and the optimizer's state in RAM."""

    def always(memory, more):
        memory.offload_state("ram")
        return memory.offloaded_state

    monkeypatch.setattr(Cuda, "max_micro_batch_tokens", 100)
    monkeypatch.setattr(Planner, "_retaining_what_fits", lambda self, settings: settings)
    monkeypatch.setattr(ModelMemory, "offload_state_unless_it_fits", always)


def encode(model, batch):
    return model(batch["input_ids"], batch["attention_mask"]).logits


def contrastive(vectors, batch):
    return -(vectors[0::2] @ vectors[1::2].T).log_softmax(1).diagonal().mean()


def test_guard_caches_gradients_and_steps_with_its_state_in_ram():
    plain, ours = (without_dropout(tiny.model("bert")) for _ in range(2))
    start = {name: weight.clone() for name, weight in plain.state_dict().items()}
    ours.to(find_device("cuda").torch)
    optimizers = [torch.optim.AdamW(model.parameters(), eps=1e-5) for model in (plain, ours)]
    guard = snugfit.Guard(ours, optimizers[1])
    for seed in range(2):
        batch = oracle.padded(tiny.records(12, seed))
        plain.zero_grad()
        (loss := contrastive(encode(plain, batch), batch)).backward()
        found = guard.backward(batch, encode=encode, loss_fn=contrastive)
        assert float(found) == pytest.approx(loss.item(), rel=1e-4)
        for optimizer in optimizers:
            optimizer.step()
    assert all(state["exp_avg"].is_cpu for state in optimizers[1].state.values())
    assert tiny.update_error(ours.cpu().state_dict(), plain.state_dict(), start) < 2e-3


def squared_loss(outputs, labels, **_):
    return F.cross_entropy(outputs.logits, labels).square()


@pytest.mark.parametrize("compute_loss_func", [None, squared_loss])
def test_the_trainer_gives_the_stock_weights_and_predictions(tmp_path, compute_loss_func):
    def trained(base, device):
        settings = SETTINGS | {"max_steps": 2, "optim": "adamw_torch"}
        arguments = transformers.TrainingArguments(tmp_path, **settings)
        # accelerate would not find the simulated GPU.
        arguments.__class__ = type("Arguments", (type(arguments),), {"device": device})
        trainer = base(
            without_dropout(tiny.model("bert")),
            *(arguments, transformers.DataCollatorWithPadding(tiny.tokenizer())),
            features("classify"),
            compute_loss_func=compute_loss_func,
        )
        trainer.accelerator.device_placement, start = False, weights_of(trainer)
        trainer.train()
        assert trainer.model.device == device
        logits = trainer.predict(features("classify", 8)).predictions
        return start, {name: weight.cpu() for name, weight in weights_of(trainer).items()}, logits

    start, expected, expected_logits = trained(transformers.Trainer, torch.device("cpu"))
    _, found, logits = trained(snugfit.Trainer, find_device("cuda").torch)
    assert tiny.update_error(found, expected, start) < 2e-3
    assert logits == pytest.approx(expected_logits, abs=1e-4)
