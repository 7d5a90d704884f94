import pytest
import torch
import torch.nn.functional as F
import transformers

import snugfit
from snugfit.memory.devices import Cpu
from tests import faults, oracle, tiny

KINDS = {
    "classifier": ("bert", transformers.AutoModelForSequenceClassification),
    "tagger": ("bert", transformers.AutoModelForTokenClassification),
    "masked": ("bert", transformers.AutoModelForMaskedLM),
    "causal": ("gpt2", transformers.AutoModelForCausalLM),
    "translator": ("bart", transformers.AutoModelForSeq2SeqLM),
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(Cpu, "most_piece_tokens", 100)


def model_and_batch(kind):
    batch = oracle.padded(tiny.records(12))
    ids, real = batch["input_ids"], batch["attention_mask"].bool()
    if kind == "masked":
        torch.manual_seed(1)
        # The longest rows have no targets, and so has their piece.
        real &= (torch.rand(ids.shape) < 0.3) & (real.sum(1, keepdim=True) < 33)
    if kind != "classifier":
        batch["labels"] = (ids % 3 if kind == "tagger" else ids).masked_fill(~real, -100)
    return tiny.model(*KINDS[kind]), batch


def unsplit(model, batch):
    loss = model(**batch).loss
    loss.backward()
    expected = oracle.gradients(model)
    model.zero_grad()
    return loss.item(), expected


def piece_shapes(model):
    shapes = []
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, out: shapes.append(ids[0].shape)
    )
    return shapes


@pytest.mark.parametrize("kind", KINDS)
def test_backward_gives_the_unsplit_gradient(kind):
    model, batch = model_and_batch(kind)
    loss, expected = unsplit(model, batch)
    guard = snugfit.Guard(model, torch.optim.AdamW(model.parameters()))
    guard.backward(batch)
    shapes = piece_shapes(model)
    found = guard.backward(batch)
    assert found.item() == pytest.approx(loss, rel=1e-5) and not found.requires_grad
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4
    if kind != "translator":
        assert len(shapes) > 2 and shapes[-1][1] < shapes[0][1]


def test_an_enclosing_autocast_does_not_shrink_the_pieces():
    model, batch = model_and_batch("classifier")
    _, expected = unsplit(model, batch)
    guard = snugfit.Guard(model)
    with torch.autocast("cpu", torch.bfloat16):
        guard.forward(batch)
        guard.backward(batch)
    assert tiny.relative_error(oracle.gradients(model), expected) < 0.1
    assert all(probed.cost.peak([512]) < 64 * 2**20 for probed in guard._probed.values())


def test_a_second_text_and_a_weight_outside_the_model():
    model, batch = model_and_batch("classifier")
    scale = torch.nn.Parameter(torch.tensor(2.0))
    batch |= {"ids_b": batch["input_ids"].flip(0), "mask_b": batch["attention_mask"].flip(0)}

    def loss_fn(model, piece):
        first = model(piece["input_ids"], piece["attention_mask"]).logits
        second = model(piece["ids_b"], piece["mask_b"]).logits
        return (scale * first * second).sum(), first.numel()

    loss, count = loss_fn(model, batch)
    (loss / count).backward()
    expected = oracle.gradients(model) | {"scale": scale.grad.clone()}
    optimizer = torch.optim.SGD([*model.parameters(), scale])
    snugfit.Guard(model, optimizer).backward(batch, loss_fn=loss_fn)
    assert tiny.relative_error(oracle.gradients(model) | {"scale": scale.grad}, expected) < 1e-4


def test_a_decoder_is_recomputed_when_one_row_does_not_fit():
    model, batch = (
        tiny.model("llama", transformers.AutoModelForCausalLM),
        model_and_batch("causal")[1],
    )
    _, expected = unsplit(model, batch)

    def loss_fn(model, piece):
        if "forward" not in vars(model.model.layers[0]):
            raise MemoryError
        count = (piece["labels"][:, 1:] != -100).sum()
        return model(**piece).loss * count, count

    snugfit.Guard(model).backward(batch, loss_fn=loss_fn)
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4
    assert model.config.use_cache


def test_labels_on_padding_keep_that_padding():
    model, batch = model_and_batch("tagger")
    batch["labels"] = batch["input_ids"] % 3
    _, expected = unsplit(model, batch)
    snugfit.Guard(model).backward(batch)
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4


@pytest.mark.parametrize("failing", [None, 100, 250, 400])
def test_accumulating_and_scaling_survive_a_shortage(failing):
    model, batch = model_and_batch("tagger")
    _, expected = unsplit(model, batch)
    guard, scaler = snugfit.Guard(model), torch.amp.GradScaler("cpu", init_scale=8.0)
    guard.backward(batch, scaler=scaler)
    with faults.FailingOperation(failing) as fault:
        guard.backward(batch, accumulate=True, scaler=scaler)
    assert fault.seen > 400
    expected = {name: 16 * gradient for name, gradient in expected.items()}
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4


def test_a_tuple_with_its_own_weighted_loss():
    model, batch = model_and_batch("classifier")
    model.unused = torch.nn.Parameter(torch.ones(3))
    weights = torch.tensor([1.0, 5.0, 0.2])
    ids, mask, labels = batch.values()
    F.cross_entropy(model(ids, mask).logits, labels, weights).backward()
    expected = oracle.gradients(model)

    def loss_fn(model, piece):
        ids, mask, labels = piece
        if len(ids) > 5:
            raise torch.OutOfMemoryError
        loss = F.cross_entropy(model(ids, mask).logits, labels, weights, reduction="sum")
        return loss, weights[labels].sum()

    snugfit.Guard(torch.nn.DataParallel(model)).backward((ids, mask, labels), loss_fn=loss_fn)
    assert model.unused.grad is None
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_forward_gives_the_logits_in_order(kind):
    model, batch = model_and_batch(kind)
    expected, found = model(**batch).logits, snugfit.Guard(model).forward(batch)
    assert found.shape == expected.shape and not found.requires_grad
    real = slice(None) if kind == "classifier" else batch["attention_mask"].bool()
    assert torch.allclose(found[real], expected[real], atol=1e-4)


@pytest.mark.parametrize(
    ("wrapper", "name"),
    [("DistributedDataParallel", "DDP"), ("FSDPModule", "FSDP"), ("DeepSpeedEngine", "DeepSpeed")],
)
def test_distributed_wrappers_are_refused_by_name(wrapper, name):
    with pytest.raises(snugfit.InputError, match=name):
        snugfit.Guard(type(wrapper, (torch.nn.Linear,), {})(2, 2))


def test_batch_norm_is_refused_in_training_mode_only():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    guard, batch = snugfit.Guard(model), (torch.randn(4, 2),)
    with pytest.raises(snugfit.InputError, match="BatchNorm '1'"):
        guard.forward(batch)
    model.eval()
    assert torch.allclose(guard.forward(batch), model(*batch))


def test_too_small_a_budget_is_refused_and_earlier_gradients_stay():
    model, batch = model_and_batch("classifier")
    model(**batch).loss.backward()
    before = oracle.gradients(model)
    with pytest.raises(snugfit.BudgetError, match='at least ram="'):
        snugfit.Guard(model, ram="50MiB").backward(batch, accumulate=True)
    assert tiny.same_bits(oracle.gradients(model), before)
