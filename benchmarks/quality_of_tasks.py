"""Train seq2seq, embed and qa with snugfit and with a peer, and score both with stock code.

The test sets are small, so both sides start from the same weights and get the same rows in the
same order. Only their dropout differs.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers

import snugfit
from benchmarks import stock
from benchmarks.trainer_peer import recipe_settings
from benchmarks.workloads import BETAS, MINILM, RECIPE, WORKLOADS, Workload
from snugfit.data.splits import Order


class Seq2Seq:
    workload, steps = replace(WORKLOADS["seq2seq"], batch_size=16), 100

    def __init__(self, data: Path, folder: Path) -> None:
        self.start = self.workload.model
        self.rows = stock.read_frame(data / self.workload.file).to_dict("records")
        test = stock.read_frame(data / "e2e/testset_w_refs.csv")
        self.references = dict(list(test.groupby("mr")["ref"].agg(list).items())[::3])

    def peer(self, rows: list[dict], settings: dict):
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.start)
        pairs = [(row["mr"], row["ref"]) for row in rows]
        return transformers.Seq2SeqTrainer(
            stock.new_model(self.workload, []),
            transformers.Seq2SeqTrainingArguments(**settings, train_sampling_strategy="sequential"),
            stock.collator(self.workload, tokenizer),
            stock.features(self.workload, pairs, tokenizer, []),
            processing_class=tokenizer,
        )

    def answers(self, folder: Path) -> list[str]:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
        tokenizer, sources, texts = (
            transformers.AutoTokenizer.from_pretrained(folder),
            [*self.references],
            [],
        )
        for start in range(0, len(sources), 32):
            inputs = tokenizer(sources[start : start + 32], padding=True, return_tensors="pt")
            ids = model.generate(**inputs, max_new_tokens=128)
            texts += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return texts

    def scores(self, answers: list[str]) -> dict[str, float]:
        """The mean over each source's references."""
        import sacrebleu
        from rouge_score.rouge_scorer import RougeScorer

        rows = zip(answers, self.references.values(), strict=True)
        pairs, rouge = (
            [(text, reference) for text, references in rows for reference in references],
            RougeScorer(["rougeL"]),
        )
        texts, references = zip(*pairs, strict=True)
        return {
            "ROUGE-L": 100
            * np.mean(
                [rouge.score(reference, text)["rougeL"].fmeasure for text, reference in pairs]
            ),
            "chrF": sacrebleu.corpus_chrf(texts, [references]).score,
        }

    def agreement(self, model: snugfit.Model, answers: list[str]) -> list[bool]:
        ours = model.predict(list(self.references))
        return [found.completion == other for found, other in zip(ours, answers, strict=True)]


def in_order(dataset, batch_size, drop_last, **_):
    return torch.utils.data.BatchSampler(range(len(dataset)), batch_size, drop_last)


class Embed:
    workload, steps = (
        Workload("stsb/stsb-en-train.csv", 32, 128, MINILM, "embed", {"task": "embed"}),
        180,
    )

    def __init__(self, data: Path, folder: Path) -> None:
        self.start = self.workload.model
        rows, self.test = (
            stock.read_rows(self.workload, data / f"stsb/stsb-en-{n}.csv")
            for n in ("train", "test")
        )
        self.rows = [{"sentence1": a, "sentence2": b, "score": score} for (a, b), score in rows]
        self.texts = [text for pair, _ in self.test for text in pair]

    def peer(self, rows: list[dict], settings: dict):
        import sentence_transformers as st
        from sentence_transformers.sentence_transformer import losses

        model = st.SentenceTransformer(self.start)
        arguments = st.SentenceTransformerTrainingArguments(**settings, batch_sampler=in_order)
        data = datasets.Dataset.from_list(rows)
        return st.SentenceTransformerTrainer(model, arguments, data, loss=losses.CoSENTLoss(model))

    def answers(self, folder: Path) -> np.ndarray:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(str(folder)).encode(self.texts)

    def scores(self, vectors: np.ndarray) -> dict[str, float]:
        from scipy.stats import spearmanr

        cosines = (vectors[::2] * vectors[1::2]).sum(1)
        return {"Spearman": 100 * spearmanr(cosines, [score for _, score in self.test]).statistic}

    def agreement(self, model: snugfit.Model, vectors: np.ndarray) -> list[bool]:
        ours = np.array([answer.embedding for answer in model.predict(self.texts)])
        return (np.abs(ours - vectors).max(1) < 1e-4).tolist()


class QA:
    """Every fifth paragraph is for testing. The peer follows transformers' own example script."""

    workload, steps = Workload("xquad/xquad.en.json", 12, 384, MINILM, "qa", lr=2e-4), 160

    def __init__(self, data: Path, folder: Path) -> None:
        articles = json.loads((data / self.workload.file).read_bytes())["data"]
        paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
        self.rows, self.test = [], []
        for number, paragraph in enumerate(paragraphs):
            questions = [
                question | {"context": paragraph["context"]} for question in paragraph["qas"]
            ]
            (self.rows if number % 5 else self.test).extend(questions)
        self.start, self.tokenizer = (
            folder / "start",
            transformers.AutoTokenizer.from_pretrained(MINILM),
        )
        torch.manual_seed(0)
        transformers.AutoModelForQuestionAnswering.from_pretrained(MINILM).save_pretrained(
            self.start
        )
        self.tokenizer.save_pretrained(self.start)

    def windows(self, rows: list[dict]):
        texts = [row["question"].lstrip() for row in rows], [row["context"] for row in rows]
        how = {"truncation": "only_second", "max_length": 384, "stride": 128, "padding": True}
        encoded = self.tokenizer(*texts, return_overflowing_tokens=True, return_tensors="pt", **how)
        return encoded, [rows[number] for number in encoded.pop("overflow_to_sample_mapping")]

    def collate(self, rows: list[dict]) -> dict:
        (encoded, owners), spans = self.windows(rows), []
        for window, row in zip(encoded.encodings, owners, strict=True):
            start, text = row["answers"][0]["answer_start"], row["answers"][0]["text"]
            span = [window.char_to_token(edge, 1) for edge in (start, start + len(text) - 1)]
            spans.append([0, 0] if None in span else span)
        first, last = torch.tensor(spans).T
        return dict(encoded, start_positions=first, end_positions=last)

    def peer(self, rows: list[dict], settings: dict):
        model = transformers.AutoModelForQuestionAnswering.from_pretrained(self.start)
        arguments = transformers.TrainingArguments(
            **settings, train_sampling_strategy="sequential", remove_unused_columns=False
        )
        return transformers.Trainer(
            model, arguments, self.collate, rows, processing_class=self.tokenizer
        )

    @torch.no_grad()
    def answers(self, folder: Path) -> list[str]:
        model, answers = transformers.AutoModelForQuestionAnswering.from_pretrained(folder), []
        for row in self.test:
            encoded, spans = self.windows([row])[0], []
            for window, starts, ends in zip(encoded.encodings, *model(**encoded)[:2], strict=True):
                inside = torch.tensor([part == 1 for part in window.sequence_ids])
                allowed = (inside[:, None] & inside).triu().tril(29)
                scores = (starts[:, None] + ends).masked_fill(~allowed, -torch.inf)
                first, last = divmod(int(scores.argmax()), len(ends))
                spans.append(
                    (float(scores.max()), window.offsets[first][0], window.offsets[last][1])
                )
            answers.append(row["context"][slice(*max(spans)[1:])])
        return answers

    def scores(self, answers: list[str]) -> dict[str, float]:
        from torchmetrics.functional.text import squad

        found = [
            {"id": row["id"], "prediction_text": text}
            for row, text in zip(self.test, answers, strict=True)
        ]
        true = [
            {"id": row["id"], "answers": {"text": [a["text"] for a in row["answers"]]}}
            for row in self.test
        ]
        return {name: float(score) for name, score in squad(found, true).items()}

    def agreement(self, model: snugfit.Model, answers: list[str]) -> list[bool]:
        return [
            prediction.answer == other
            for prediction, other in zip(model.predict(self.test), answers, strict=True)
        ]


TRIALS = {"seq2seq": Seq2Seq, "embed": Embed, "qa": QA}


def compare(name: str, data: Path, folder: Path, seed: int) -> None:
    trial = TRIALS[name](data, folder)
    workload, ours, theirs = trial.workload, folder / "snugfit", folder / "peer"
    # Whole batches only, so that the peer's batches are the same in every epoch.
    rows = trial.rows[: len(trial.rows) // workload.batch_size * workload.batch_size]
    options = {key: getattr(workload, key) for key in ("batch_size", "max_length", "lr")}
    options |= RECIPE | workload.options | {"betas": BETAS, "max_steps": trial.steps, "seed": seed}
    options |= {"max_answer_length": 30} if name == "qa" else {}
    snugfit.train(rows, model=trial.start, out=ours, valid_size=0, **options)
    answers = trial.answers(ours)
    agreed = trial.agreement(snugfit.load(ours), answers)
    print(
        f"{name}, snugfit: {trial.scores(answers)}; predict agrees on {sum(agreed)}/{len(agreed)}"
    )

    order = Order(len(rows), workload.batch_size, seed)
    drawn = [rows[number] for step in range(trial.steps) for number in order.indices(step)]
    settings = recipe_settings(workload, theirs, trial.steps, seed)
    trainer = trial.peer(drawn, settings | {"per_device_train_batch_size": workload.batch_size})
    trainer.train()
    trainer.save_model()
    print(f"{name}, peer: {trial.scores(trial.answers(theirs))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=TRIALS)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--models", type=Path, help="keep the models here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.trials:
            compare(name, args.data, Path(args.models or scratch, f"{name}{args.seed}"), args.seed)


if __name__ == "__main__":
    main()
