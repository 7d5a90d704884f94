"""Train a workload with sentence-transformers or TRL, and log its steps as snugfit does."""

from pathlib import Path

import datasets
import torch

from benchmarks import peers, stock
from benchmarks.trainer_peer import has_bf16, logging_trainer, recipe_settings
from benchmarks.workloads import Workload


def cached_loss(workload: Workload, file: Path, settings: dict, size: str):
    """`size` is a mini-batch's rows, such as 64, or its tokens, such as 1024tokens."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer(workload.model)
    model.max_seq_length = workload.max_length
    unit = "mini_batch_num_tokens" if size.endswith("tokens") else "mini_batch_size"
    loss = losses.CachedMultipleNegativesRankingLoss(
        model, **{unit: int(size.removesuffix("tokens"))}
    )
    pairs = [{"anchor": a, "positive": b} for (a, b), _ in stock.read_rows(workload, file)]
    arguments = st.SentenceTransformerTrainingArguments(**settings)
    data = datasets.Dataset.from_list(pairs)
    return logging_trainer(st.SentenceTransformerTrainer, model, arguments, data, loss=loss)


def dpo(workload: Workload, file: Path, settings: dict, variant: str = "default"):
    """By default TRL uses gradient checkpointing. The variant `fast` does not."""
    import trl

    config = trl.DPOConfig(
        **settings,
        max_length=workload.max_length,
        gradient_checkpointing=variant != "fast",
        model_init_kwargs={"dtype": torch.float32},
    )
    data = datasets.Dataset.from_list(stock.preferences(file))
    return logging_trainer(trl.DPOTrainer, workload.model, args=config, train_dataset=data)


PEERS = {"cached": cached_loss, "trl": dpo}


def main() -> None:
    args, workload = peers.start(__doc__)
    peer, *variant = args.peer.split(":")
    settings = recipe_settings(workload, args.out, args.steps)
    settings |= {"per_device_train_batch_size": workload.batch_size, "bf16": has_bf16()}
    PEERS[peer](workload, args.data / workload.file, settings, *variant).train()


if __name__ == "__main__":
    main()
