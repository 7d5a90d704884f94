"""Going block by block, with rows cut into chunks, gives the stock model's result on whole rows."""

import itertools
import json
import shutil
from collections import Counter
from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import transformers

import snugfit
from snugfit.engine import regions
from snugfit.engine.activation_store import ActivationStore
from snugfit.engine.copy_stream import CopyStream
from snugfit.engine.devices import find_device
from snugfit.engine.microbatch import MemorySettings
from snugfit.engine.runner import Runner
from snugfit.engine.streamer import row_tiles
from snugfit.errors import DiskError
from snugfit.models.huggingface.packed.block_pass import StackPass
from snugfit.models.huggingface.packed.tile_kernels import PlainKernel, fastest_kernel
from snugfit.models.huggingface.packed.varlen import AttentionKind
from snugfit.models.sampling import Sampler
from snugfit.system.units import MIB
from snugfit.training.learner import Learner
from tests import oracle, tiny
from tests.faults import FailingOperation
from tests.sampling import exhaustive

pytestmark = pytest.mark.usefixtures("small_tiles")
ALL = 10**6
ON_DISK = MemorySettings(16, block_major=True)
IN_MEMORY = replace(ON_DISK, store_on_device=MIB)
STREAMED = replace(ON_DISK, optimizer_state="disk", offloaded=ALL)
SGD = {"optimizer": "sgd", "lr": 0.1, "momentum": 0.9}
ONE_STEP = oracle.RECIPE | {"max_steps": 1, "warmup": 0}
# With their two special tokens, these rows end inside a chunk of 16, at its end and just past it.
# The last four share chunks.
WORD_COUNTS = (51, 30, 15, 14, 7, 3, 1, 1)


def rows_of(kind):
    rows = []
    for number, count in enumerate(WORD_COUNTS):
        words = [tiny.WORDS[(7 * number + n * n) % 90] for n in range(count)]
        tags = [tiny.TAGS[(number + n) % 3] for n in range(count)]
        row = {"text": " ".join(words)}
        row |= {"label": tiny.LABELS[number % 3]} if kind == "classify" else {}
        rows.append({"words": words, "tags": tags} if kind == "tag" else row)
    return rows


def whole_gradient(trained):
    if trained.stored:
        spans = row_tiles(torch.Size(trained.shape), trained.parameter.device)
        found = torch.cat([trained.stored.gradient.read(span).cpu().clone() for span in spans])
    else:
        found = trained.gradient.cpu().clone()
    if trained.active_rows is None:
        return found
    return torch.zeros(trained.parameter.shape).index_copy(0, trained.active_rows.cpu(), found)


@pytest.fixture
def first_step(force_settings, monkeypatch, tmp_path):
    """Its loss and gradient, and the adapters' values, which are made to matter."""

    def run(folder, kind, settings, **changes):
        gradients, adapters, step, update = {}, {}, Learner.step, Learner.update

        def spy_on_update(self, *given, **more):
            gradients.update({w.name: whole_gradient(w) for w in self.network.weights.trained})
            update(self, *given, **more)

        def spy_on_step(self, *given):
            random = torch.Generator().manual_seed(0)
            for name, parameter in self.network.module.named_parameters():
                if ".lora_" in name:
                    adapters[name] = 0.1 * torch.randn(parameter.shape, generator=random)
                    parameter.data.copy_(adapters[name])
            return step(self, *given)

        force_settings(settings)
        options = ONE_STEP | tiny.options_for(kind) | changes
        with monkeypatch.context() as patch:
            patch.setattr(Learner, "update", spy_on_update)
            patch.setattr(Learner, "step", spy_on_step)
            out = tmp_path / "out"
            snugfit.train(rows_of(kind), model=folder, out=out, overwrite=True, **options)
        assert json.loads((out / "run.json").read_text())["plan"]["block_major"]
        loss = json.loads((out / "metrics.jsonl").read_text().splitlines()[0])["loss"]
        return loss, gradients, adapters

    return run


def stock_step(folder, kind, adapters):
    model = tiny.auto_class(kind).from_pretrained(folder).eval()
    if adapters:
        names = sorted({name.partition(".lora_")[0] for name in adapters})
        transposed = model.config.model_type == "gpt2"
        config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=names, fan_in_fan_out=transposed)
        peft.inject_adapter_in_model(config, model).load_state_dict(adapters, strict=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model.double().requires_grad_()
    loss = model(**oracle.stock_batch(kind, rows_of(kind), tokenizer, 0)).loss
    loss.backward()
    return loss.item(), oracle.gradients(model)


@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize(
    ("kind", "family", "settings"),
    [
        ("causal", "llama", STREAMED),
        ("causal", "qwen3", IN_MEMORY),
        ("causal", "gpt2", ON_DISK),
        # Its window of 6 tokens is shorter than a chunk.
        ("causal", "mistral", IN_MEMORY),
        ("classify", "bert", STREAMED),
        ("classify", "modernbert mean", IN_MEMORY),
        *exhaustive(
            ("causal", "mistral", replace(ON_DISK, micro_batch_tokens=4)),
            ("classify", "modernbert", ON_DISK),
            ("classify", "llama", IN_MEMORY),
            ("classify", "roberta", IN_MEMORY),
            ("tag", "modernbert", STREAMED),
            ("tag", "electra", IN_MEMORY),
            ("tag", "gpt2", STREAMED),
            ("masked", "bert", STREAMED),
            ("masked", "distilbert", IN_MEMORY),
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_gradient_is_the_stock_models(first_step, model_folder, kind, family, settings, lora):
    folder = model_folder(family, kind)
    loss, found, adapters = first_step(folder, kind, settings, lora=lora)
    expected_loss, expected = stock_step(folder, kind, adapters)
    assert bool(adapters) == bool(lora) and (lora or found.keys() == expected.keys())
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert tiny.relative_error(found, {name: expected[name] for name in found}) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "family", "precision", "tolerance"),
    [
        ("causal", "llama", "fp32", 1e-5),
        ("causal", "mistral", "fp16", 0.02),
        ("classify", "bert", "fp32", 1e-5),
        ("causal", "qwen3", "bf16", 0.1),
    ],
)
def test_the_gradient_on_a_gpu(
    first_step, model_folder, monkeypatch, kind, family, precision, tolerance
):
    """Each of the three places holds some of the weights, and some of the activations."""
    settings = replace(STREAMED, on_disk=5, store_on_device=2**13, store_in_ram=2**15)
    folder = model_folder(family, kind)
    monkeypatch.setattr("snugfit.training.learner._FIRST_LOSS_SCALE", 1.0)
    _, found, _ = first_step(folder, kind, settings, device="cuda", precision=precision)
    assert tiny.relative_error(found, stock_step(folder, kind, {})[1]) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("missing", ["wait", "wait for the main stream"])
def test_the_simulator_notices_a_copy_that_is_not_waited_for(
    simulator, first_step, model_folder, monkeypatch, missing
):
    if missing == "wait":
        monkeypatch.setattr(CopyStream, "wait", lambda self: None)
    else:
        monkeypatch.setattr(
            CopyStream, "copying", lambda self, *_, **__: torch.cuda.stream(self._stream)
        )
    settings = replace(STREAMED, store_in_ram=MIB)
    with pytest.raises(RuntimeError, match="Race between streams"):
        first_step(model_folder("llama", "causal"), "causal", settings, device="cuda")


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu, id="for_cuda"),
        pytest.param("cuda", torch.float16, marks=pytest.mark.gpu, id="for_cuda in fp16"),
    ],
    ids=str,
)
def test_a_fused_kernel_passes_its_trial(device, dtype):
    kind = AttentionKind(heads=4, key_heads=2, size=16, causal=True)
    assert type(fastest_kernel(find_device(device).torch, dtype, kind)) is not PlainKernel


@pytest.fixture(autouse=True)
def store_as_forced(monkeypatch):
    """Or else the planner would give the store the memory that is left over."""
    monkeypatch.setattr("snugfit.engine.planner.Planner._with_larger_store", lambda _, given: given)


@pytest.fixture
def train(force_settings, tmp_path):
    def run(folder, kind, settings, out="out", **changes):
        force_settings(settings)
        options = oracle.RECIPE | tiny.options_for(kind) | {"max_steps": 3} | changes
        return snugfit.train(tiny.rows_for(kind, 40), model=folder, out=tmp_path / out, **options)

    return run


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        ("answers", "llama", {"label_smoothing": 0.1}),
        ("masked", "bert", {"optimizer": "lamb"}),
        ("tag", "bert", {"freeze": 1}),
        ("pairs", "bert", {"unfreeze_every": 1}),
    ],
    ids=str,
)
def test_the_update_is_the_plain_loops(train, model_folder, tmp_path, kind, family, changes):
    folder, rows = model_folder(family, kind), tiny.rows_for(kind, 40)
    found = tiny.weights(train(folder, kind, STREAMED, **changes).out)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", kind, max_steps=3, **changes)
    assert tiny.update_error(found, expected, tiny.weights(folder)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "family", "changes"),
    [
        ("preference", "llama", {}),
        ("qa", "bert", {}),
        ("classify", "modernbert mean", {"freeze": "all"}),
        ("answers", "gpt2", {"lora": 4, "precision": "bf16"}),
        *exhaustive(
            ("multi-label", "modernbert", {}), ("answers", "llama", {"lora": 4, "quantize": "nf4"})
        ),
    ],
    ids=str,
)
def test_a_run_and_its_scores_are_those_with_whole_rows(train, model_folder, kind, family, changes):
    folder, changes = model_folder(family, kind), changes | SGD | {"valid_size": 8}
    found = train(folder, kind, STREAMED, **changes)
    expected = train(folder, kind, MemorySettings(2048), "whole", **changes)
    tolerance = 0.05 if "precision" in changes else 1e-4
    assert found.scores == pytest.approx(expected.scores, rel=tolerance, abs=1e-5)
    weights = (tiny.weights(place) for place in (found.out, expected.out, folder))
    assert tiny.update_error(*weights) < tolerance * 3


@pytest.mark.parametrize(("kind", "family"), [("causal", "gpt2"), ("classify", "bert")])
def test_a_chunk_that_is_computed_again_drops_the_same_units(
    first_step, model_folder, monkeypatch, kind, family
):
    """The gradient must be that of the loss, whose slope is measured with the same seed."""
    folder, backward, slopes = model_folder(family, kind), Learner.backward, []

    def measure_slope(self, batch, *given):
        losses = backward(self, batch, *given)
        if len(batch.ids) > 1:
            trained = self.network.weights.trained
            gradients, ends = [whole_gradient(weight) for weight in trained], []
            norm = sum(gradient.square().sum() for gradient in gradients) ** 0.5
            for distance in (0.003, -0.006):
                for weight, gradient in zip(trained, gradients, strict=True):
                    weight.parameter.data += distance * gradient / norm
                ends.append(sum(backward(self, batch, *given).parts))
            slopes.append(float((ends[0] - ends[1]) / 0.006 / norm))
        return losses

    without_dropout = first_step(folder, kind, IN_MEMORY)[0]
    monkeypatch.setattr(Learner, "backward", measure_slope)
    assert first_step(folder, kind, IN_MEMORY, dropout=0.3)[0] != pytest.approx(without_dropout)
    assert slopes == [pytest.approx(1, abs=2e-3)]


def test_weights_cross_as_often_for_many_chunks_as_for_few(train, model_folder, monkeypatch):
    moved, step = Counter(), Learner.step

    def counting(method):
        def counted(self, offset, tensor):
            # Not the rows of the embedding table, of which each token reads one.
            moved[method.__name__] += tensor.nbytes * (tensor.nbytes > 4 * 32)
            method(self, offset, tensor)

        return counted

    def bytes_in_a_step(settings):
        monkeypatch.setattr(Learner, "step", lambda *given: moved.clear() or step(*given))
        seen = []
        callbacks = [lambda event: seen.append(moved.copy()) if hasattr(event, "lr") else None]
        settings = replace(settings, offloaded=ALL, store_on_device=4 * MIB)
        train(
            model_folder("llama", "causal"), "causal", settings, overwrite=True, callbacks=callbacks
        )
        return seen[-1]

    # A guess of what to read ahead may be wrong, and would count too.
    monkeypatch.setattr("snugfit.engine.streamer._ReadAhead._finish_pending", lambda self: None)
    monkeypatch.setattr("snugfit.engine.streamer.ThreadPoolExecutor", lambda *given: mock.Mock())
    for name in ("read", "write"):
        monkeypatch.setattr(regions.OpenFile, name, counting(getattr(regions.OpenFile, name)))
    few, many = (bytes_in_a_step(MemorySettings(n, block_major=True)) for n in (128, 16))
    assert many == few
    assert bytes_in_a_step(MemorySettings(16)).total() > 3 * many.total()


def test_running_out_of_memory_anywhere_loses_nothing(train, model_folder, monkeypatch):
    folder, backward = model_folder("llama", "causal"), Learner.backward
    settings = replace(STREAMED, micro_batch_tokens=32, store_on_device=2**15)
    expected = train(folder, "causal", settings, "whole", **SGD, max_steps=6)
    faults = [FailingOperation()]

    def failing(self, batch, number, *given):
        if len(batch.ids) == 1:
            return backward(self, batch, number, *given)
        with faults[-1]:
            losses = backward(self, batch, number, *given)
        faults.append(FailingOperation(faults[0].seen * (1 + number) // 8))
        return losses

    monkeypatch.setattr(Learner, "backward", failing)
    found = train(folder, "causal", settings, **SGD, max_steps=6)
    weights = (tiny.weights(place) for place in (found.out, expected.out, folder))
    assert found.recoveries == 5 and tiny.update_error(*weights) < 1e-4


def test_trials_that_skip_a_deep_models_middle_leave_it_whole(
    first_step, model_folder, monkeypatch
):
    monkeypatch.setattr("snugfit.training.setup._LONG_ROW", 8)
    folder = model_folder("llama", "causal", num_hidden_layers=6, initializer_range=0.05)
    _, found, _ = first_step(folder, "causal", STREAMED)
    assert tiny.relative_error(found, stock_step(folder, "causal", {})[1]) < 1e-5


def test_a_run_resumes_in_the_other_order(train, model_folder, monkeypatch):
    folder = model_folder("llama", "causal")
    expected = train(folder, "answers", MemorySettings(2048), "whole")
    monkeypatch.setattr("snugfit.training.resume.StoredRun.memory_settings", None)
    for settings in (STREAMED, MemorySettings(64), IN_MEMORY):
        found = train(folder, "answers", settings, time_limit="0s")
    weights = (tiny.weights(place) for place in (found.out, expected.out, folder))
    assert found.finished and tiny.update_error(*weights) < 1e-3


def test_a_resumed_run_keeps_its_chunks_and_so_its_dropout(train, model_folder):
    folder = model_folder("gpt2", "causal")
    expected = train(folder, "causal", ON_DISK, "unbroken", dropout=0.2)
    train(folder, "causal", ON_DISK, dropout=0.2, time_limit="0s")
    found = train(folder, "causal", MemorySettings(2048), dropout=0.2)
    assert tiny.same_bits(tiny.weights(found.out), tiny.weights(expected.out))


def test_recovery_cuts_a_row_that_no_longer_fits_whole(
    force_settings, model_folder, monkeypatch, tmp_path
):
    folder, rows = model_folder("llama", "causal"), tiny.rows_for("causal", 12, longest=120)
    options = oracle.RECIPE | tiny.options_for("causal") | SGD | {"max_steps": 2, "warmup": 0}
    attend = torch.nn.functional.scaled_dot_product_attention

    def short_of_memory(query, *given, **more):
        if query.shape[2] > 70:
            raise MemoryError
        return attend(query, *given, **more)

    force_settings(MemorySettings(2048))
    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", short_of_memory)
        run = snugfit.train(rows, model=folder, out=tmp_path / "out", **options)
    expected = oracle.plain_loop(folder, rows, tmp_path / "plain", "causal", **options)
    assert (
        run.recoveries
        and tiny.update_error(tiny.weights(run.out), expected, tiny.weights(folder)) < 1e-4
    )


@pytest.fixture
def no_room_for_whole_rows(monkeypatch):
    """As if every row were too long for the budget. Counts the block-major passes."""
    follow, forward, passes = Runner.follow, StackPass.forward, []

    def counted(self):
        # The trial at load time has larger chunks.
        passes.extend([1] * (self.micro_batches[0][0][0].tokens <= 8))
        forward(self)

    def start():
        monkeypatch.setattr(
            Runner, "follow", lambda self, plan: follow(self, plan) or setattr(self, "_room", 0)
        )
        monkeypatch.setattr("snugfit.inference.generation._SLACK", 1e9)
        monkeypatch.setattr("snugfit.engine.block_major.CHUNK_SIZES", (8,))
        monkeypatch.setattr(StackPass, "forward", counted)
        return passes

    return start


@pytest.mark.parametrize(
    ("kind", "family"), [("classify", "modernbert"), ("tag", "bert"), ("masked", "roberta")]
)
def test_rows_too_long_for_the_budget_are_scored_in_chunks(
    no_room_for_whole_rows, model_folder, kind, family
):
    folder, rows = model_folder(family, kind), tiny.rows_for(kind, 6)
    expected = snugfit.evaluate(folder, rows, device="cpu", precision="fp32")
    passes = no_room_for_whole_rows()
    found = snugfit.evaluate(folder, rows, device="cpu", precision="fp32")
    assert passes and found.loss == pytest.approx(expected.loss, rel=1e-5)


@pytest.mark.parametrize(
    ("family", "how"),
    [("llama", {}), ("mistral", {"num_beams": 3}), ("gpt2", {"temperature": 0.8, "seed": 1})],
    ids=str,
)
def test_a_prompt_too_long_for_the_budget_gets_the_same_text(
    no_room_for_whole_rows, model_folder, tmp_path, family, how
):
    folder = shutil.copytree(model_folder(family, "causal"), tmp_path / "model")
    if "num_beams" in how:
        transformers.GenerationConfig(**how).save_pretrained(folder)
        how = {}
    rows = [{"text": " ".join(tiny.WORDS[n : n + count])} for n, count in enumerate((70, 33, 5))]
    options = how | {"max_new_tokens": 9, "device": "cpu", "precision": "fp32"}
    expected = snugfit.load(folder, **options).predict(rows)
    passes = no_room_for_whole_rows()
    assert snugfit.load(folder, **options).predict(rows) == expected and len(passes) == 2


def test_a_long_prompt_that_runs_out_of_memory_draws_the_same_text(
    no_room_for_whole_rows, model_folder, monkeypatch
):
    no_room_for_whole_rows()
    model = snugfit.load(model_folder("llama", "causal"), temperature=1.0, max_new_tokens=9)
    rows, draw, calls = [" ".join(tiny.WORDS[:50])], Sampler.__call__, itertools.count()
    expected = model.predict(rows)

    def failing(self, logits):
        if next(calls) == 3:
            raise MemoryError
        return draw(self, logits)

    monkeypatch.setattr(Sampler, "__call__", failing)
    assert model.predict(rows) == expected and next(calls) > 4


def test_a_disk_too_small_for_a_long_row_is_named_before_the_work(
    no_room_for_whole_rows, model_folder, monkeypatch
):
    passes, model = no_room_for_whole_rows(), snugfit.load(model_folder("bert"))
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: mock.Mock(free=100))
    with pytest.raises(DiskError, match="SNUGFIT_CACHE"):
        model.predict([" ".join(tiny.WORDS[:50])])
    assert not passes


def test_the_store_fills_the_device_first_and_then_the_disk():
    store, values = ActivationStore(torch.device("cpu")), torch.randn(3, 8, 8)
    with store.opened(on_device=2 * values[0].nbytes, in_ram=0):
        slots = [store.slot((8, 8), torch.float32) for _ in values]
        for slot, part in zip(slots * 2, [*values, *values], strict=True):
            slot.add(part)
        assert [slot.view is None for slot in slots] == [False, False, True]
        assert torch.equal(torch.stack([*store.read_each(slots)]), 2 * values)
