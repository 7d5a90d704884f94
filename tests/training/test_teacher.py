"""--teacher: the student's update, its scores, the cache of outputs, and what is refused."""

import json
import shutil
import sys
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import snugfit
from snugfit.errors import InputError, Interrupted
from snugfit.system.disk import stores_folder
from snugfit.tasks.distilling import TargetStudent
from snugfit.training import teaching
from tests import oracle, tiny
from tests.sampling import exhaustive

QUICK = {"max_steps": 2, "batch_size": 8, "precision": "fp32", "device": "cpu"}
LABEL_KEYS = {"label", "tags"}


def save(folder, family, kind, labels, tokenizer=None, **changes):
    changes |= {"id2label": dict(enumerate(labels)), "hidden_size": 48}
    tiny.model(family, tiny.auto_class(kind), **changes).save_pretrained(folder)
    (tokenizer or tiny.tokenizer()).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Wider than the student, and with its labels in another order."""
    return save(tmp_path_factory.mktemp("teacher"), "bert", "classify", tiny.LABELS[::-1])


def partly_labelled(rows):
    unlabelled = [{key: None if key in LABEL_KEYS else row[key] for key in row} for row in rows]
    return [rows[n] if n % 4 == 0 else unlabelled[n] for n in range(len(rows))]


def texts(count=24):
    return [{"text": row["text"]} for row in tiny.records(count)]


def stock_logits(model, rows):
    return model(**tiny.tokenizer()([r["text"] for r in rows], padding=True, return_tensors="pt"))[
        0
    ]


def mixed_targets(probabilities, names, labels):
    """Half of a labelled row's or word's target is its label."""
    for target, name in zip(probabilities, names, strict=True):
        if name:
            target /= 2
            target[labels.index(name)] += 0.5
    return probabilities


def assert_same_update(student, teacher, rows, kind, loss, tmp_path, **changes):
    expected = oracle.plain_loop(student, rows, tmp_path / "plain", kind, loss=loss, **changes)
    recipe = oracle.RECIPE | changes
    snugfit.train(rows, model=student, teacher=teacher, out=tmp_path / "out", **recipe)
    start = tiny.weights(student)
    assert tiny.update_error(tiny.weights(tmp_path / "out"), expected, start) < 2e-3


@pytest.mark.parametrize(
    "settings",
    [
        oracle.SETTINGS["small micro-batches"],
        *exhaustive([oracle.STREAMED]),
    ],
)
def test_a_classifier_gets_the_update_of_a_plain_loop(
    model_folder, teacher, tmp_path, force_settings, small_tiles, settings
):
    force_settings(settings)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(teacher).double()

    def loss(model, rows, step):
        with torch.no_grad():
            targets = stock_logits(stock, rows).softmax(1).flip(1)
        targets = mixed_targets(targets, [row["label"] for row in rows], tiny.LABELS)
        return F.cross_entropy(stock_logits(model, rows), targets, label_smoothing=0.1)

    rows, changes = (
        partly_labelled(tiny.records(30)),
        {"labels": tiny.LABELS, "label_smoothing": 0.1},
    )
    assert_same_update(model_folder(), teacher, rows, "classify", loss, tmp_path, **changes)


def test_tags_line_up_by_word_between_two_tokenizers(model_folder, tmp_path, force_settings):
    force_settings(oracle.SETTINGS["small micro-batches"])
    by_character = tiny.qwen2_tokenizer()
    teacher = save(tmp_path / "teacher", "qwen2", "tag", tiny.TAGS, by_character)
    stock = transformers.AutoModelForTokenClassification.from_pretrained(teacher).double()

    def loss(model, rows, step):
        logits, targets = [], []
        for row in rows:
            text, words = " ".join(row["words"]), len(row["words"])
            tokens = by_character(text, return_tensors="pt")
            firsts = [tokens.char_to_token(n) for n, letter in enumerate(text) if letter == "w"]
            with torch.no_grad():
                probabilities = stock(**tokens).logits[0, firsts].softmax(1)
            targets.append(mixed_targets(probabilities, row["tags"] or [None] * words, tiny.TAGS))
            logits.append(stock_logits(model, [{"text": text}])[0, 1:-1])
        return F.cross_entropy(torch.cat(logits), torch.cat(targets))

    rows = partly_labelled(tiny.rows_for("tag", 24, longest=12))
    assert_same_update(model_folder(kind="tag"), teacher, rows, "tag", loss, tmp_path, max_steps=4)


@pytest.mark.exhaustive
def test_regression_learns_the_teachers_values(model_folder, tmp_path):
    teacher = save(tmp_path / "teacher", "bert", "regress", ["value"], problem_type="regression")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(teacher).double()

    def loss(model, rows, step):
        values = stock_logits(stock, rows)[:, 0].tolist()
        pairs = zip(values, (row["label"] for row in rows), strict=True)
        targets = [value if label is None else (value + label) / 2 for value, label in pairs]
        return F.mse_loss(stock_logits(model, rows)[:, 0], torch.tensor(targets).double())

    rows = partly_labelled(tiny.rows_for("regress", 30))
    assert_same_update(model_folder(kind="regress"), teacher, rows, "regress", loss, tmp_path)


@pytest.mark.exhaustive
def test_a_reranker_learns_the_teachers_logits(model_folder, tmp_path, force_settings):
    force_settings(oracle.SETTINGS["small micro-batches"])
    teacher = save(tmp_path / "teacher", "bert", "regress", ["LABEL_0"])
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(teacher).double()

    def logits(model, rows):
        sides = ([row[key] for row in rows] for key in ("query", "passage"))
        return model(**tiny.tokenizer()(*sides, padding=True, return_tensors="pt")).logits[:, 0]

    def loss(model, rows, step):
        targets = logits(stock, rows).detach().sigmoid()
        for n, row in enumerate(rows):
            if row["label"] is not None:
                targets[n] = (targets[n] + row["label"] / 2) / 2
        return F.mse_loss(logits(model, rows), targets.logit())

    rows = [
        {"query": row["anchor"], "passage": row["positive"], "label": n % 3}
        for n, row in enumerate(tiny.rows_for("embed", 30))
    ]
    student, rows = model_folder(kind="regress"), partly_labelled(rows)
    assert_same_update(student, teacher, rows, "regress", loss, tmp_path, task="rerank")


@pytest.mark.exhaustive
def test_the_teacher_grades_a_rerankers_mined_passages(model_folder, tmp_path, monkeypatch):
    teacher = save(tmp_path / "teacher", "bert", "regress", ["LABEL_0"])
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(teacher)
    with_targets, seen = TargetStudent.with_targets, []

    def recording(self, batch, step):
        inputs = with_targets(self, batch, step)
        if step is not None:
            seen.extend(zip(inputs.ids, inputs.targets, batch.targets, strict=True))
        return inputs

    monkeypatch.setattr(TargetStudent, "with_targets", recording)
    job = QUICK | {"task": "rerank", "hard_negatives": 2, "valid_size": 2, "batch_size": 30}
    rows = tiny.rows_for("embed", 12, longest=5)
    snugfit.train(rows, model=model_folder(), teacher=teacher, out=tmp_path / "out", **job)
    assert sum(len(grade) for *_, grade in seen[-30:]) == 10
    for ids, target, grade in seen:
        taught = stock(torch.tensor(ids).long()[None]).logits.sigmoid().item()
        expected = (taught + 1) / 2 if len(grade) else taught
        assert torch.tensor(target).sigmoid().item() == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """It has another width, tokenizer, pooling and similarity than its student."""
    folder = tmp_path_factory.mktemp("encoder")
    body = modules.Transformer(
        str(save(folder / "body", "qwen2", "embed", ["a"], tiny.qwen2_tokenizer()))
    )
    SentenceTransformer(
        modules=[body, modules.Pooling(48, "lasttoken"), modules.Normalize()],
        prompts={"query": "w9 ", "document": "w8 "},
        similarity_fn_name="euclidean",
    ).save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def mean_vectors(model, texts):
    batch = tiny.tokenizer()(texts, padding=True, return_tensors="pt")
    summed = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    return F.normalize(summed)


def without_diagonal(matrix):
    return matrix[~torch.eye(len(matrix), dtype=torch.bool)].view(len(matrix), -1)


def rows_to_embed(form):
    """Only every third row has more than a text."""
    rows = []
    for n, row in enumerate(tiny.rows_for("embed", 30, longest=8)):
        first, second = row["anchor"], f"{row['positive']} w195"
        rows.append(
            {
                "labels": {"text": first, "label": None if n % 3 else tiny.LABELS[n % 2]},
                "pairs": {"anchor": first, "positive": None if n % 3 else second},
                "scores": {"sentence1": first, "sentence2": second, "score": None if n % 3 else n},
            }[form]
        )
    return rows


@pytest.mark.parametrize("form", ["pairs", *exhaustive(["labels"], ["scores"])])
def test_an_embedding_model_learns_the_teachers_similarities(
    model_folder, encoder, tmp_path, force_settings, monkeypatch, form
):
    force_settings(oracle.SETTINGS["small micro-batches"])
    monkeypatch.setattr("snugfit.tasks.contrastive.CHUNK_SCORES", 100)
    stock = SentenceTransformer(str(encoder), device="cpu")

    def loss(model, rows, step):
        texts, prompts, partners, scored = [], [], [], []
        for row in rows:
            of_row = [row[key] for key in row if key not in ("label", "score") and row[key]]
            if form == "pairs" and len(of_row) == 2:
                partners.append((len(texts), len(texts) + 1))
            if row.get("score") is not None:
                scored.append((len(texts), row["score"]))
            is_search = len(of_row) == 2 and row.get("score") is None
            prompts += ["w9 ", "w8 "] if is_search else [""] * len(of_row)
            texts += of_row
        labels = {n: row["label"] for n, row in enumerate(rows) if row.get("label")}
        partners += [(i, j) for i, j in permutations(labels, 2) if labels[i] == labels[j]]
        theirs = stock.encode(list(map(str.__add__, prompts, texts)), convert_to_tensor=True)
        targets = without_diagonal(20 * stock.similarity(theirs, theirs).double()).softmax(1)
        known = torch.zeros(len(texts), len(texts), dtype=torch.float64)
        for pair in partners:
            known[pair] = 1
        for target, of_text in zip(targets, without_diagonal(known), strict=True):
            if of_text.any():
                target[:] = (target + of_text / of_text.sum()) / 2
        ours = mean_vectors(model, texts)
        similarities = 20 * ours @ ours.T
        total = F.cross_entropy(without_diagonal(similarities), targets)
        gaps = [
            similarities[i, i + 1] - similarities[j, j + 1]
            for (i, lower), (j, higher) in permutations(scored, 2)
            if lower < higher
        ]
        return total + (torch.stack(gaps).exp().sum().log1p() / 2 if gaps else 0)

    student = model_folder(kind="embed")
    assert_same_update(student, encoder, rows_to_embed(form), "embed", loss, tmp_path, max_steps=4)
    assert SentenceTransformer(str(tmp_path / "out")).encode("w1").shape == (32,)


@pytest.mark.exhaustive
def test_plain_texts_go_with_any_validation_of_an_embedding_model(model_folder, encoder, tmp_path):
    texts = [row["anchor"] for row in tiny.rows_for("embed", 30, longest=8)]
    (data := tmp_path / "texts.txt").write_text("\n".join(texts[:20]))
    job = {"model": model_folder(kind="embed"), "teacher": encoder, "overwrite": True, **QUICK}
    valid = [{"text": text} for text in texts[20:]]
    run = snugfit.train(data, valid=valid, out=tmp_path / "out", **job)
    ours, theirs = (
        without_diagonal(20 * model.similarity(*[model.encode(texts[20:])] * 2))
        for model in (SentenceTransformer(str(folder)) for folder in (run.out, encoder))
    )
    expected = {
        "agreement": float(torch.stack([ours.ravel(), theirs.ravel()]).corrcoef()[0, 1]),
        "loss": float(F.kl_div(ours.log_softmax(1), theirs.softmax(1), reduction="batchmean")),
    }
    assert run.scores == pytest.approx(expected, abs=1e-3)
    for form, score in (("scores", "spearman"), ("pairs", "mrr"), ("labels", "mrr")):
        valid = rows_to_embed(form)[::3]
        run = snugfit.train(data, valid=valid, out=tmp_path / "out", **job)
        scores = snugfit.evaluate(run.out, valid, precision="fp32")
        assert run.scores[score] == pytest.approx(getattr(scores, score), abs=1e-5)


@pytest.mark.exhaustive
def test_rows_that_a_teacher_let_through_are_not_reused_without_one(
    model_folder, teacher, tmp_path, write_csv
):
    data, job = write_csv(partly_labelled(tiny.records(48))), {"model": model_folder(), **QUICK}
    snugfit.train(data, teacher=teacher, out=tmp_path / "taught", **job)
    with pytest.raises(InputError, match="has no label"):
        snugfit.train(data, out=tmp_path / "alone", **job)


@pytest.mark.exhaustive
def test_a_new_head_is_first_fitted_to_the_teachers_answers(model_folder, teacher, tmp_path):
    rows, errors = texts(60), []
    auto = transformers.AutoModelForSequenceClassification
    taught = stock_logits(auto.from_pretrained(teacher), rows).detach().softmax(1)
    for name, option in (("fitted", {}), ("random", {"fit_head": False})):
        job = QUICK | {"model": model_folder(kind="masked"), "lr": 1e-6} | option
        run = snugfit.train(rows, teacher=teacher, out=tmp_path / name, **job)
        logits = stock_logits(auto.from_pretrained(run.out), rows).detach()
        errors.append(F.kl_div(logits.log_softmax(1), taught, reduction="batchmean"))
    best_constant = F.kl_div(taught.mean(0).log().expand_as(taught), taught, reduction="batchmean")
    assert errors[0] < best_constant < errors[1]


@pytest.mark.checks_folder
def test_validation_without_labels_scores_agreement_and_says_so(
    model_folder, teacher, tmp_path, caplog
):
    valid = [{"text": row["text"]} for row in tiny.records(20, seed=1)]
    run = snugfit.train(
        texts(), model=model_folder(), teacher=teacher, valid=valid, out=tmp_path / "out", **QUICK
    )
    auto = transformers.AutoModelForSequenceClassification
    student, stock = auto.from_pretrained(run.out), auto.from_pretrained(teacher)
    assert student.config.id2label == stock.config.id2label
    logits, answers = stock_logits(student, valid).detach(), stock_logits(stock, valid).argmax(1)
    expected = {
        "agreement": float((logits.argmax(1) == answers).float().mean()),
        "loss": float(F.cross_entropy(logits, answers)),
    }
    assert run.scores == pytest.approx(expected, abs=1e-5)
    assert "measure agreement with the teacher" in caplog.text
    card = (run.out / "README.md").read_text()
    assert "model-labelled" in card and str(teacher) not in card


@pytest.mark.exhaustive
def test_validation_with_labels_has_the_usual_scores(model_folder, teacher, tmp_path):
    valid = tiny.records(20, seed=1)
    run = snugfit.train(
        texts(), model=model_folder(), teacher=teacher, valid=valid, out=tmp_path / "out", **QUICK
    )
    scores = snugfit.evaluate(run.out, valid, precision="fp32")
    assert run.scores["loss"] == pytest.approx(scores.loss, abs=1e-5)
    assert run.scores["accuracy"] == scores.accuracy and "agreement" not in run.scores


@pytest.fixture
def answered(monkeypatch):
    """The texts that a teacher has been run on, in chunks of ten."""
    outputs, seen = teaching.TeacherPass._outputs, []

    def recording(self, rows):
        seen.extend(row.text for row in rows)
        return outputs(self, rows)

    monkeypatch.setattr(teaching.TeacherPass, "_outputs", recording)
    monkeypatch.setattr(teaching, "_NUMBERS_AT_ONCE", 30)
    return seen


def test_the_teacher_answers_each_row_once_however_often_the_run_stops(
    model_folder, teacher, tmp_path, write_csv, answered, monkeypatch
):
    data, teacher = write_csv(texts()), shutil.copytree(teacher, tmp_path / "teacher")
    job = {"model": model_folder(), "teacher": teacher, "valid_size": 0, **QUICK}
    for _ in range(2):
        with pytest.raises(Interrupted, match="same command goes on"):
            snugfit.train(data, out=tmp_path / "stopped", time_limit="0.001s", **job)
    assert not snugfit.train(data, out=tmp_path / "stopped", time_limit="0.001s", **job).finished
    changed = shutil.copytree(tmp_path / "stopped", tmp_path / "changed")
    assert snugfit.train(out=tmp_path / "stopped").finished
    assert answered == [row["text"] for row in texts()]

    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path / "another cache"))
    snugfit.train(data, out=tmp_path / "whole", **job)
    assert tiny.same_bits(tiny.weights(tmp_path / "stopped"), tiny.weights(tmp_path / "whole"))

    save(teacher, "bert", "classify", tiny.LABELS[::-1], initializer_range=0.1)
    with pytest.raises(InputError, match=r"now another model: 'config.json', 'model.safetensors'"):
        snugfit.train(out=changed)


@pytest.mark.exhaustive
def test_the_cache_follows_the_teacher_and_the_texts_but_not_the_student(
    model_folder, teacher, tmp_path, answered
):
    def rows_answered(rows, **changes):
        answered.clear()
        job = {"model": model_folder(), "teacher": teacher, **QUICK} | changes
        snugfit.train(rows, out=tmp_path / "out", overwrite=True, **job)
        return len(answered)

    assert rows_answered(texts()) == 24
    assert rows_answered(tiny.records(24), model=model_folder("gpt2"), lora=4, max_length=8) == 0
    assert rows_answered([*texts(23), {"text": "w1"}]) == 24
    other = save(tmp_path / "other", "bert", "classify", tiny.LABELS[::-1], initializer_range=0.1)
    assert rows_answered(texts(), teacher=other) == 24
    for file in stores_folder().glob("teacher-*/*"):
        file.write_bytes(file.read_bytes()[:50])
    assert rows_answered(texts()) == 24


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="needs Gloo")
def test_two_processes_share_one_pass_of_the_teacher(
    model_folder, teacher, tmp_path, write_csv, answered, caplog
):
    caplog.set_level("INFO")
    student, data = model_folder(), write_csv(texts())
    job = oracle.RECIPE | {"model": student, "teacher": teacher}
    snugfit.train(data, out=tmp_path / "two", **job | {"device": "cpu,cpu"})
    assert caplog.text.count("The teacher answers 24 rows") == 1
    snugfit.train(data, out=tmp_path / "one", **job)
    assert not answered and len(list(stores_folder().glob("teacher-*"))) == 1
    weights = map(tiny.weights, (tmp_path / "two", tmp_path / "one", student))
    assert tiny.update_error(*weights) < 2e-3


def test_plan_only_times_the_teacher(model_folder, teacher, answered):
    forecast = snugfit.plan(texts(200), model=model_folder(), teacher=teacher, **QUICK)
    assert forecast.fits and forecast.seconds and 0 < len(answered) < 40


def test_check_reads_rows_without_labels(teacher, tmp_path, write_csv, command):
    rows = [row | {"author": f"a{n % 2}"} for n, row in enumerate(texts())]
    found = json.loads(command("check", write_csv(rows), "--teacher", teacher, "--json").out)
    assert (found["rows"], found["labels"], found["unused"]) == (24, {}, ["author"])
    # A column of the teacher's labels is found, whatever it is called.
    rows = [{"text": r["text"], "pet": r["label"]} for r in partly_labelled(tiny.records(24))]
    findings = snugfit.check(write_csv(rows), teacher=teacher)
    assert (findings.rows, findings.labels) == (24, dict.fromkeys(tiny.LABELS, 2))
    (lines := tmp_path / "lines.txt").write_text("\n".join(row["text"] for row in rows))
    assert snugfit.check(lines, teacher=teacher).rows == 24
    tagger = save(tmp_path / "tagger", "bert", "tag", tiny.TAGS)
    assert snugfit.check(lines, teacher=tagger).rows == 24
    (words := tmp_path / "words.txt").write_text("w1 B-X\nw2 O\n\nw3 O\n")
    assert snugfit.check(words, teacher=tagger).rows == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "lm"}, "--teacher does not apply to --task lm"),
        ({"task": "tag"}, "is a model for --task classify, not tag"),
        ({"teacher": "masked"}, "has no trained head"),
        ({"teacher": "awd-lstm"}, "has no trained head"),
        ({"label": "Cat"}, "does not know the label 'Cat'.*Did you mean cat"),
        ({"label": ["cat", "dog"]}, "has lists of labels"),
        ({"labels": ["cat", "dog"]}, "differs in 'bird'"),
        ({"class_weights": "balanced"}, "--class-weights does not go with --teacher"),
        ({"task": "rerank"}, "is a model for --task classify, not rerank"),
        ({"folds": 2}, "every row needs one"),
        ({"out": "teacher", "overwrite": True}, "--teacher .* is the model in --out"),
    ],
)
def test_what_cannot_be_distilled_is_refused_by_name(
    model_folder, teacher, tmp_path, change, message
):
    change, rows = dict(change), partly_labelled(tiny.records(12))
    rows[0]["label"] = change.pop("label", "cat")
    named = {"masked": model_folder(kind="masked"), "teacher": teacher}
    change = {key: named.get(str(value), value) for key, value in change.items()}
    job = {"model": model_folder(), "teacher": teacher, "out": tmp_path / "out", **QUICK}
    with pytest.raises(InputError, match=message):
        snugfit.train(rows, **job | change)
