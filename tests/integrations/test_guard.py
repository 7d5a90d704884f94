import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers

import snugfit
from snugfit.engine.budget import Budget
from snugfit.engine.devices import Cpu
from snugfit.engine.planner import Planner
from snugfit.integrations import offloading
from tests import faults, oracle, tiny

KINDS = {
    "classifier": ("bert", transformers.AutoModelForSequenceClassification),
    "tagger": ("bert", transformers.AutoModelForTokenClassification),
    "masked": ("bert", transformers.AutoModelForMaskedLM),
    "causal": ("gpt2", transformers.AutoModelForCausalLM),
    "translator": ("bart", transformers.AutoModelForSeq2SeqLM),
}


@pytest.fixture(autouse=True)
def small_micro_batches(monkeypatch):
    monkeypatch.setattr(Cpu, "max_micro_batch_tokens", 100)


def model_and_batch(kind):
    batch = oracle.padded(tiny.records(12))
    ids, real = batch["input_ids"], batch["attention_mask"].bool()
    if kind == "masked":
        torch.manual_seed(1)
        # The longest rows have no targets, and so has their micro-batch.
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


def micro_batch_shapes(model):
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
    assert guard.backward(batch).item() == pytest.approx(loss, rel=1e-5)
    assert guard._model_loss._stock.network.packed
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4
    shapes = micro_batch_shapes(model)
    found = guard.backward(batch)
    assert found.item() == pytest.approx(loss, rel=1e-5) and not found.requires_grad
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4
    # With a hook on it, the model runs its own forward.
    if kind != "translator":
        assert len(shapes) > 2 and shapes[-1][1] < shapes[-3][1]


def test_an_enclosing_autocast_does_not_shrink_the_micro_batches():
    model, batch = model_and_batch("classifier")
    _, expected = unsplit(model, batch)
    guard = snugfit.Guard(model)
    with torch.autocast("cpu", torch.bfloat16):
        guard.forward(batch)
        guard.backward(batch)
    assert tiny.relative_error(oracle.gradients(model), expected) < 0.1
    costs = [planned.costs[False][0] for planned in guard._guarded.planner._planned.values()]
    assert len(costs) == 2 and all(cost.peak([512]) < 64 * 2**20 for cost in costs)


def test_a_second_text_and_a_weight_outside_the_model():
    model, batch = model_and_batch("classifier")
    scale = torch.nn.Parameter(torch.tensor(2.0))
    batch |= {"ids_b": batch["input_ids"].flip(0), "mask_b": batch["attention_mask"].flip(0)}

    def loss_fn(model, micro_batch):
        first = model(micro_batch["input_ids"], micro_batch["attention_mask"]).logits
        second = model(micro_batch["ids_b"], micro_batch["mask_b"]).logits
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

    def loss_fn(model, micro_batch):
        if "forward" not in vars(model.model.layers[0]):
            raise MemoryError
        count = (micro_batch["labels"][:, 1:] != -100).sum()
        return model(**micro_batch).loss * count, count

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
def test_accumulating_and_scaling_survive_running_out_of_memory(failing):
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

    def loss_fn(model, micro_batch):
        ids, mask, labels = micro_batch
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


def test_without_a_mask_a_batch_is_split_by_rows_and_planned_once(monkeypatch):
    model, sizes, plans = torch.nn.Linear(4, 1), [], []
    plan = Planner.plan
    monkeypatch.setattr(Planner, "plan", lambda self: plans.append(1) or plan(self))

    def loss_fn(model, micro_batch):
        sizes.append(len(micro_batch[0]))
        return model(micro_batch[0]).square().sum(), sizes[-1]

    inputs, guard = torch.randn(250, 4), snugfit.Guard(model)
    model(inputs).square().mean().backward()
    expected = oracle.gradients(model)
    for _ in range(3):
        guard.backward((inputs,), loss_fn=loss_fn)
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-5
    assert 1 < max(sizes) <= 100 and len(plans) == 1


def test_block_sparse_attention_is_refused_before_a_probe_switches_it_off():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    model = transformers.BigBirdModel(transformers.BigBirdConfig(**sizes, sep_token_id=3))
    with pytest.raises(snugfit.InputError, match="original_full"):
        snugfit.Guard(model)
    assert model.attention_type == "block_sparse"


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


def in_batch_loss(encodings, batch):
    first, second = encodings
    return F.cross_entropy(first @ second.T, torch.arange(len(first)))


def two_views(model, micro_batch):
    hidden = model.bert(micro_batch["input_ids"], micro_batch["attention_mask"]).last_hidden_state
    return hidden[:, 0], hidden[:, 1]


def test_a_loss_that_couples_rows_is_refused_and_exact_with_encode():
    model, batch = model_and_batch("classifier")
    (expected_loss := in_batch_loss(two_views(model, batch), batch)).backward()
    expected, guard = oracle.gradients(model), snugfit.Guard(model)

    def summed(model, micro_batch):
        rows = len(micro_batch["labels"])
        return rows * in_batch_loss(two_views(model, micro_batch), micro_batch), rows

    with pytest.raises(snugfit.InputError, match=r"contrastive.*encode\(model"):
        guard.backward(batch, loss_fn=summed)
    shapes = micro_batch_shapes(model)
    loss = guard.backward(batch, encode=two_views, loss_fn=in_batch_loss)
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    assert tiny.relative_error(oracle.gradients(model), expected) < 1e-4
    assert max(rows for rows, _ in shapes) < 12


@pytest.mark.parametrize("failing", [None, 300, 1300])
def test_encode_replays_dropout_and_survives_running_out_of_memory(monkeypatch, failing):
    """Without activations kept, the gradient must still be that of the loss that was returned."""
    monkeypatch.setattr(Planner, "_retaining_what_fits", lambda self, settings: settings)
    model, batch = model_and_batch("classifier")
    guard, graphs = snugfit.Guard(model.train()), {}

    def encode(model, micro_batch):
        views = two_views(model, micro_batch)
        if torch.is_grad_enabled():
            graphs.update(
                (tuple(ids[ids != 1].tolist()), pair)
                for ids, *pair in zip(micro_batch["input_ids"], *views, strict=True)
            )
        return views

    guard.backward(batch, encode=encode, loss_fn=in_batch_loss)
    with faults.FailingOperation(failing) as fault:
        loss = guard.backward(batch, encode=encode, loss_fn=in_batch_loss)
    assert fault.seen > 1300
    replayed = [torch.stack([pair[side] for pair in list(graphs.values())]) for side in (0, 1)]
    assert len(replayed[0]) == 12 and loss.item() == pytest.approx(
        in_batch_loss(replayed, None).item()
    )


@pytest.mark.parametrize("failing_pass", ["first", "second"])
def test_encodings_are_freed_before_recovery_and_after_the_step(monkeypatch, failing_pass):
    model, batch = model_and_batch("classifier")
    guard, encodings, alive_at_recovery = snugfit.Guard(model), [], []

    def alive():
        return sum(encoding() is not None for encoding in encodings)

    def fail_once(*_):
        if not alive_at_recovery:
            raise MemoryError

    def encode(model, micro_batch):
        views = two_views(model, micro_batch)
        encodings.append(weakref.ref(views[0]))
        if is_planned and len(encodings) == 2:
            assert alive() == 2
            if failing_pass == "first":
                fail_once()
            views[0].register_hook(fail_once)
        return views

    is_planned = False
    guard.backward(batch, encode=encode, loss_fn=in_batch_loss)
    is_planned = True
    encodings.clear()
    monkeypatch.setattr(Budget, "release", lambda budget: alive_at_recovery.append(alive()))
    guard.backward(batch, encode=encode, loss_fn=in_batch_loss)
    assert alive_at_recovery == [0] and not alive()


def test_a_loss_fn_that_returns_a_mean_is_told_so():
    model, batch = model_and_batch("classifier")
    with pytest.raises(snugfit.InputError, match="must return two things"):
        snugfit.Guard(model).backward(batch, loss_fn=lambda model, rows: model(**rows).loss)
    with pytest.raises(snugfit.InputError, match="return the sum"):
        snugfit.Guard(model).backward(
            batch, loss_fn=lambda model, rows: (model(**rows).loss, len(rows["labels"]))
        )


def test_a_random_loss_is_not_taken_for_a_coupled_one(caplog):
    model, batch = model_and_batch("classifier")

    def loss_fn(model, micro_batch):
        logits = model(**micro_batch).logits
        return (logits + torch.randn_like(logits)).square().sum(), len(logits)

    assert snugfit.Guard(model).backward(batch, loss_fn=loss_fn) > 0
    assert "could not be checked" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(torch.optim.SGD, momentum=0.9),
        functools.partial(torch.optim.AdamW, amsgrad=True, eps=1e-4),
    ],
)
def test_streamed_frozen_weights_and_offloaded_state_change_nothing(monkeypatch, make):
    monkeypatch.setattr(offloading, "SLICE_NUMEL", 500)
    monkeypatch.setattr(offloading, "_MIN_FROZEN_NUMEL", 1)
    (model, batch), (stock, _) = model_and_batch("causal"), model_and_batch("causal")
    start = {name: values.clone() for name, values in stock.state_dict().items()}
    for either in (model, stock):
        either.transformer.h[0].requires_grad_(False)
    optimizer, plain = (make(either.parameters(), lr=0.01) for either in (model, stock))
    guard = snugfit.Guard(model, optimizer)
    for step in range(4):
        if step == 1:
            memory = guard._guarded.memory
            assert memory.stream_frozen_weights() and memory.offload_state("disk")
        guard.backward(batch)
        optimizer.step()
        plain.zero_grad()
        stock(**batch).loss.backward()
        plain.step()
    assert tiny.update_error(model.state_dict(), stock.state_dict(), start) < 1e-3
    assert tiny.relative_error(oracle.gradients(model), oracle.gradients(stock)) < 1e-3
