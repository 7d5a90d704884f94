"""One trained model, loaded inside a budget to predict or to generate."""

import functools
import itertools
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from snugfit.config.options import TASK_OPTIONS, UseOptions, flag
from snugfit.data.batch import Batch
from snugfit.data.encoders.chats import PromptEncoder
from snugfit.data.encoders.encoder import Encoder
from snugfit.engine.block_major import BlockMajorNeeds
from snugfit.engine.budget import Budget
from snugfit.engine.plan import MemoryNeeds, Plan
from snugfit.engine.processes import ProcessGroup
from snugfit.engine.runner import Runner
from snugfit.errors import InputError, listing
from snugfit.inference import loader
from snugfit.inference.forward import predict_batch
from snugfit.inference.generation import Generator, generation_cost
from snugfit.models.head import CAUSAL_LM, EMBEDDING
from snugfit.models.model_files import changed_files, check_adapted_model, checksums
from snugfit.models.network import Network
from snugfit.models.registry import model_name, open_model
from snugfit.models.sampling import Decoding, Sampler
from snugfit.models.spec import BaseModel, ModelSpec
from snugfit.records.events import Listener, Notice
from snugfit.records.export_files import holds_an_export
from snugfit.records.run_files import (
    ADAPTER_CONFIG,
    ADAPTER_FOLDER,
    FOLDS,
    Record,
    read_record,
    record_warning,
    stored_recipe,
)
from snugfit.system.disk import read_json
from snugfit.system.units import MIB
from snugfit.tasks.registry import task_of_kind, task_of_model
from snugfit.tasks.task import Task, TaskContext

if TYPE_CHECKING:
    from snugfit.inference.onnx_graph import OnnxGraph

# For the rows that have been read but not yet answered, and the tokenizer's work on them.
_STREAMING_BYTES = 32 * MIB
# A reference model is planned after the rows are read, when the process has grown by up to this.
_GROWTH_BEFORE_REFERENCE = 48 * MIB
_PLANNED_LENGTH = 512
_NEW_TOKENS = 128

PredictRows = Callable[[Batch], list[np.ndarray]]


def _record_of(name: str, listener: Listener) -> Record:
    folder = Path(name)
    if folder.name == ADAPTER_FOLDER and (folder / ADAPTER_CONFIG).exists():
        folder = folder.parent
    record = read_record(folder) or {}
    if not record and read_json(folder / FOLDS).get("made_by") == "snugfit":
        raise InputError(
            f"{name} holds a cross-validation, with a model for each fold. Name one, such as "
            f"{folder / 'fold-1'}."
        )
    if warning := record_warning(folder):
        listener(Notice(warning))
    if record and not record["finished"]:
        step = record["best_step"] or record["step"]
        listener(Notice(f"The run in {name} is unfinished. These are step {step}'s weights."))
    return record


def _open_export(name: str, options: UseOptions, listener: Listener) -> tuple[BaseModel, Record]:
    # Imported late, since transformers takes memory that a recurrent model need not pay for.
    from snugfit.inference.onnx_graph import check_options
    from snugfit.models.huggingface.exported import ExportedModel

    check_options(model := ExportedModel.of_folder(name), options)
    task = task_of_model(model)
    if "run" not in model.about:
        unknown = ["long"] * task.cuts_rows + ["label_separator"] * task.several_labels
        unknown += [option for option in task.options if option in TASK_OPTIONS]
        if flags := [flag(n) for n in unknown if n not in ("threshold", *options.given())]:
            listener(
                Notice(
                    f"An earlier snugfit exported {name}, and did not store {', '.join(flags)}. "
                    "If the run had other values than the defaults, give them, or export again."
                )
            )
    return model, model.record(task.kind)


def _is_to_embed(base: BaseModel, options: UseOptions) -> bool:
    """Any encoder can be scored as the embedding model that training would start from."""
    may_rerank = not base.saved_head or base.saved_head.has_one_output
    return options.task == "embed" or bool(options.corpus and not (options.task or may_rerank))


class TrainedModel:
    def __init__(
        self,
        folder: str,
        options: UseOptions,
        budget: Budget,
        listener: Listener,
        group: ProcessGroup | None = None,
        *,
        load: bool = True,
    ) -> None:
        """Without `load`, no weight is read until it is needed."""
        self._options, self._budget, self._listener = options, budget, listener
        self._group = group = group or ProcessGroup()
        self.stop_strings: list[str] = []
        """Texts that end a generated answer and are not single tokens."""
        if is_export := holds_an_export(Path(name := model_name(folder))):
            base, record = _open_export(name, options, listener)
        else:
            record, base = _record_of(name, listener), open_model(name)
        if not record and _is_to_embed(base, options):
            base = replace(base, saved_head=EMBEDDING)
        self.base, self.record = base, record
        if not (head := base.saved_head):
            raise InputError(f"{name} is a new model. Train it first: snugfit train.")
        wanted = options.task or ("rerank" if options.queries and base.can_rerank else None)
        self._task_class = task = (
            task_of_kind(record["kind"], base) if record else task_of_model(base, wanted)
        )
        base.check_head(head, task.name)
        if options.task not in (None, task.name):
            raise InputError(f"{folder} is a model for --task {task.name}, not {options.task}.")
        _refuse_unused_options(options, task)
        if options.chat_template:
            self.base = base = base.with_chat_template(options.chat_template)
            if head != CAUSAL_LM:
                raise InputError("--chat-template applies only to a causal language model.")
        choosing = options, base, budget, listener, group
        self.precision = "fp32" if is_export else loader.choose_precision(*choosing)

        recipe = stored_recipe(record) if record else base.default_recipe(head)
        if recipe.max_target_length and not record:
            recipe = replace(recipe, max_target_length=base.max_new_tokens)
        overrides = {k: v for k, v in options.given().items() if k in ("long", *TASK_OPTIONS)}
        self.recipe = replace(recipe, **overrides)
        if self.recipe.threshold == "auto":
            self.recipe = replace(self.recipe, threshold=_fitted_threshold(record, folder))
        length = options.max_length or (recipe.max_length if record else None)
        tokenizer = base.tokenizer(head, recipe, length)
        default = task.default_max_length(tokenizer.max_length, has_answers=False)
        self.tokenizer = tokenizer.limited_to(length or default)
        whole = task.default_max_length(tokenizer.max_length, has_answers=True)
        self.chat_tokenizer = tokenizer.limited_to(length or whole)
        """Running text is cut into blocks by default, but a chat is scored whole."""
        prompts = not options.max_length and head == CAUSAL_LM and tokenizer.model_limit
        self._longest = tokenizer.limited_to(max(self.chat_tokenizer.max_length, prompts or 0))
        chats = record["rows"].get("answers") if record else tokenizer.has_chat_template
        self._head, self._is_chat_model = head, bool(chats or options.chat_template)
        self._graph = self._load_graph() if is_export else None
        self.task = self.task_for(has_answers=self._is_chat_model)
        self._loaded: _Loaded | None = None
        if load and not is_export:
            self._load(base, spare=_GROWTH_BEFORE_REFERENCE * self.task.needs_reference)

    def task_for(self, *, has_answers: bool, roles: Collection[str] = ()) -> Task:
        if self._options.chat_template and not has_answers:
            raise InputError("These rows are plain texts, not chats. Leave --chat-template out.")
        labels = list(self._head.labels)
        context = TaskContext(labels, self.recipe, self.tokenizer, self.base, has_answers, roles)
        return self._task_class.create(context)

    def _load_graph(self) -> "OnnxGraph":
        from snugfit.inference.onnx_graph import OnnxGraph
        from snugfit.models.huggingface.exported import ExportedModel

        assert isinstance(self.base, ExportedModel)
        graph = OnnxGraph(self.base, self._budget, self.tokenizer.max_length, _STREAMING_BYTES)
        self.base = replace(self.base, width=graph.width)
        return graph

    def plan(self) -> Plan:
        """The one that loading would follow now."""
        return self._planned(self.base, 0, load=False).plan

    def load(self) -> None:
        self._load(self.base)

    def _planned(self, base: BaseModel, spare: int, *, load: bool) -> loader.PlannedModel:
        spec, budget = base.spec(self._head, self._longest, None), self._budget
        needs = functools.partial(self._needs, spec, spare)
        with budget.device.computing():
            return loader.plan_and_load(
                spec, budget, self.precision, needs, self._listener, load=load, group=self._group
            )

    def _load(self, base: BaseModel, *, spare: int = 0) -> "_Loaded":
        """In place of whatever is loaded now. The plan leaves `spare` bytes of RAM unused."""
        if self._loaded and self._loaded.base is base:
            return self._loaded
        self._loaded, budget = None, self._budget
        planned = self._planned(base, spare, load=True)
        if (network := planned.network) is None:
            raise planned.plan.refusal("It would take less with a lower --max-length.")
        recovery: dict[str, Any] = {
            "offload_weights": functools.partial(
                loader.offload_weights, network, budget, planned.plan
            ),
            "warn": lambda message: loader.warn_of_device(self._listener, message),
        }
        runner = Runner(network.module, budget, planned.plan, context=network.running, **recovery)
        generator = Generator(network, budget, planned.plan, **recovery)
        check_adapted_model(base.name)
        if base is not self.base:
            self._check_reference(base.name)
        self._loaded = _Loaded(base, network, runner, generator)
        return self._loaded

    def _check_reference(self, name: str) -> None:
        before = None if self._options.reference else self.record.get("model_files")
        if before and (changed := changed_files(before, checksums(name))):
            raise InputError(
                f"The scores compare with {name}, which has changed since the run started from it: "
                f"{listing(changed, 4)}. Name the model to compare with in --reference."
            )

    def _needs(self, spec: ModelSpec, spare: int, network: Network) -> MemoryNeeds:
        layout, max_length = network.layout, self._longest.max_length
        cost = loader.inference_cost(network, self.task, max_length)
        has_cache = self.task.generates and not self.base.carries_state
        generation = generation_cost(network, max_length, self._beams) if has_cache else cost
        # The rows are not known yet. One that is longer than planned runs alone or in chunks.
        length = min(self.tokenizer.max_length, layout.chunk_length or _PLANNED_LENGTH)
        tokens = layout.size_factor * self._budget.device.max_micro_batch_tokens
        lengths = np.full(tokens // length, length)
        longest, blocks = generation.peak([length + (self.recipe.max_target_length or 0)]), None
        if network.block_major:
            blocks = BlockMajorNeeds.of(network.block_major.sizes(), cost)
            if max_length > length:
                longest = max(longest, blocks.least_bytes(np.array([max_length])))
        return MemoryNeeds(
            **loader.model_needs(spec, network, self._budget),
            training=False,
            # A forward pass is a third of training's arithmetic. Generation has one for each token.
            passes=3 * (_NEW_TOKENS if self.task.generates else 1),
            batches=[lengths],
            longest=lengths,
            cost=cost,
            generation_cost=generation,
            block_major=blocks,
            validation=longest,
            bookkeeping=_STREAMING_BYTES + spare,
            staging=network.embedding_bytes,
        )

    @property
    def _beams(self) -> int:
        return 1 if _samples(self._options) else self.recipe.beams or 1

    def predict_batch(self, task: Task, batch: Batch, base: BaseModel | None = None) -> np.ndarray:
        """With another `base`, that model runs in place of this one."""
        self._check_same(batch)
        with self._refusing_nan():
            if self._graph:
                return self._graph.predict_batch(task, batch)
            loaded = self._load(base or self.base)
            return predict_batch(loaded.network, loaded.runner, task, batch, group=self._group)

    def _check_same(self, batch: Batch) -> None:
        """Each process has read the rows for itself, and a file may have changed meanwhile."""
        if self._group.size > 1:
            self._group.check_same(rows=[zlib.crc32(ids.tobytes()) for ids in batch.ids])

    def reference(self) -> BaseModel:
        """The model that a preference model's scores are relative to."""
        name = self._options.reference or self.record["options"]["model"]
        try:
            reference = open_model(model_name(name))
        except InputError as error:
            raise InputError(
                f"{error}\nThe scores compare with the model that the run started from. If it has "
                "moved, name it with --reference."
            ) from error
        reference.check_head(self._head, self.task.name)
        if tokens := self.recipe.add_tokens:
            # As it was when the run started.
            return reference.with_new_tokens(self._head, tokens, may_be_known=True)
        return reference

    def with_generated(self, task: Task, batch: Batch) -> Batch:
        """For a task whose scores need the text that the model writes."""
        if not (prompts := task.prompts_to_score(batch)):
            return batch
        _, decoding = self._prompting()
        with self._refusing_nan():
            texts = self._load(self.base).generator.each_once(prompts, decoding, group=self._group)
        return batch.with_extras(generated=texts)

    @contextmanager
    def _refusing_nan(self) -> Iterator[None]:
        try:
            yield
        except FloatingPointError:
            raise InputError(
                f"{self.base.name} gives outputs that are not finite numbers, so it has no "
                "answer. Its weights are damaged, or its training diverged."
            ) from None

    def row_predictor(self, first_row: int = 0) -> tuple[Encoder, PredictRows]:
        """An encoder for unlabelled rows, and a function that gives each row's predictions."""
        if not self.task.generates:
            encoder = self.task.prediction_encoder(self.tokenizer, self.base, self.recipe)
            return encoder, self._by_row
        encoder, decoding = self._prompting()
        row_numbers = itertools.count(first_row)

        def generate(batch: Batch) -> list[np.ndarray]:
            numbers = np.array([next(row_numbers) for _ in batch.ids])
            self._check_same(batch)
            with self._refusing_nan():
                return self._load(self.base).generator(
                    *(batch.ids, decoding),
                    sampler_for=lambda n: _sampler(self._options, numbers[n]),
                    group=self._group,
                )

        return encoder, generate

    def _by_row(self, batch: Batch) -> list[np.ndarray]:
        inputs = self.task.without_targets(batch)
        counts = self.task.outputs_of_rows(batch, inputs)
        return np.split(self.predict_batch(self.task, inputs), counts.cumsum()[:-1])

    def _prompting(self) -> tuple[Encoder, Decoding]:
        tokenizer, options = self.tokenizer, self._options
        self.base.check_generation()
        if self.base.is_encoder_decoder:
            length = options.max_new_tokens or self.recipe.max_target_length or _NEW_TOKENS
            self.base.check_recipe(
                replace(self.base.default_recipe(self._head), max_target_length=length)
            )
            encoder = self.task.prediction_encoder(tokenizer, self.base, self.recipe)
            return encoder, Decoding(length, beams=self._beams)
        if tokenizer.backward:
            raise InputError(
                "A backward model reads from right to left, so it cannot go on writing."
            )
        limit = options.max_length or tokenizer.model_limit or _PLANNED_LENGTH
        new_tokens = options.max_new_tokens or min(_NEW_TOKENS, limit // 2)
        if new_tokens + len(tokenizer.before) + len(tokenizer.after) >= limit:
            raise InputError(
                f"--max-new-tokens {new_tokens} leaves no room in {limit} tokens for a prompt."
            )
        prompts = PromptEncoder(
            tokenizer.limited_to(limit - new_tokens), as_chat=self._is_chat_model
        )
        self.stop_strings = prompts.stop_strings
        return prompts, Decoding(new_tokens, [*tokenizer.end, *prompts.stop_ids], self._beams)


class _Loaded(NamedTuple):
    base: BaseModel
    network: Network
    runner: Runner
    generator: Generator


def _refuse_unused_options(options: UseOptions, task: type[Task]) -> None:
    given = options.given()
    for name in ("temperature", "top_p"):
        if name in given and not task.generates:
            raise InputError(f"{flag(name)} applies only to a model that generates text.")
    for name in (*TASK_OPTIONS, "reference"):
        if name in given and name not in task.options:
            raise InputError(f"{flag(name)} does not apply to a model for --task {task.name}.")
    if _samples(options) and given.get("beams", 1) > 1:
        raise InputError("Give --beams or --temperature and --top-p, not both.")


def _fitted_threshold(record: Record, folder: str) -> str | None:
    if not record or record["recipe"].get("threshold") != "auto":
        raise InputError(
            f"{folder} was not trained with --threshold auto, so it has no fitted threshold. "
            "Give a number, such as --threshold 0.3."
        )
    # A run that has not been validated yet has none either, and uses 0.5.
    return str(fitted) if (fitted := record["scores"].get("threshold")) else None


def _samples(options: UseOptions) -> bool:
    return options.temperature != 0 and (options.temperature, options.top_p) != (None, None)


def _sampler(options: UseOptions, rows: np.ndarray) -> Sampler | None:
    """None for greedy decoding. A row's draws depend only on the seed and its place in the file."""
    if not _samples(options):
        return None
    generators = [np.random.default_rng([options.seed or 0, row]) for row in rows.tolist()]
    return Sampler(options.temperature or 1.0, options.top_p or 1.0, generators)
