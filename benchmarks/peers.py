"""The tools that snugfit is timed beside: the variants of each, what it needs, and its command.

A variant is a peer's name and some switches, as in `group_by_length+compile+no_cudnn`.
"""

import argparse
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.workloads import TRIALS, WORKLOADS, Workload


class Peer(NamedTuple):
    module: str
    """The module of `benchmarks` that trains with it."""
    imports: tuple[str, ...] = ("accelerate",)
    needs_gpu: bool = False


TUNED = ("group_by_length", "batch_rebalance")
CHAT_PEERS = ("unsloth", "liger", "peft_trainer")
PEERS = {
    **dict.fromkeys(("default", *TUNED, "leanest", "snugfit_trainer"), Peer("trainer_peer")),
    **dict.fromkeys(("peft", "peft_checkpointing"), Peer("peft_peer", ("peft",))),
    "cached": Peer("library_peers", ("sentence_transformers",)),
    "trl": Peer("library_peers", ("trl",)),
    "peft_trainer": Peer("chat_peers", ("peft",)),
    "liger": Peer("chat_peers", ("peft", "liger_kernel"), needs_gpu=True),
    "unsloth": Peer("unsloth_peer", ("unsloth",), needs_gpu=True),
}
SWITCHES = ("compile", "flash", "no_cudnn", "padding_free")


def name_of(variant: str) -> str:
    """`trl` for `trl:fast+no_cudnn`."""
    return variant.split("+")[0].split(":")[0]


def variants(side: str, *, on_gpu: bool) -> list[str]:
    """The ways to run a side, of which the fastest counts. One with switches is run as it is."""
    name = name_of(side)
    if name not in PEERS or "+" in side:
        return [side]
    # cuDNN's attention may plan anew for every shape, which can cost more than it saves.
    attentions = ["", "+no_cudnn"] if on_gpu else [""]
    if name in TUNED and on_gpu:
        return [
            side + way + kernel for way in ("", "+compile") for kernel in (*attentions, "+flash")
        ]
    if PEERS[name].module == "chat_peers":
        found = [side + way + kernel for way in ("", "+padding_free") for kernel in attentions]
        return found + [f"{side}+padding_free+flash"] * on_gpu
    return [side + kernel for kernel in attentions]


def why_not_run(variant: str, python: str, *, on_gpu: bool) -> str | None:
    peer, flash = PEERS[name_of(variant)], "flash" in variant.split("+")
    reasons = [
        f"{package} is not installed"
        for package in (*peer.imports, *["flash_attn"] * flash)
        if not _is_installed(package, python)
    ]
    reasons += ["it needs an NVIDIA GPU"] * ((peer.needs_gpu or flash) and not on_gpu)
    return ", and ".join(reasons) or None


def _is_installed(package: str, python: str) -> bool:
    probe = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({package!r}) is None)"
    return subprocess.run([python, "-c", probe], check=False).returncode == 0


def command(variant: str, workload_name: str, python: str) -> list[str]:
    """The options that `start` reads are still to be added."""
    peer, *switches = variant.split("+")
    module = f"benchmarks.{PEERS[name_of(peer)].module}"
    return [python, "-m", module, workload_name, peer, "--switches", *switches]


def start(description: str) -> tuple[argparse.Namespace, Workload]:
    """In a peer's process: read its command line, and set the switch that is global to torch."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workload", choices=[*WORKLOADS, *TRIALS])
    parser.add_argument("peer")
    parser.add_argument("--switches", nargs="*", choices=SWITCHES, default=[])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, help="default: the workload's")
    parser.add_argument("--batch-size", type=int, help="default: the workload's")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if name_of(args.peer) not in PEERS:
        parser.error(f"{args.peer} is none of {', '.join(PEERS)}")
    if "no_cudnn" in args.switches:
        torch.backends.cuda.enable_cudnn_sdp(False)
    trial = TRIALS.get(args.workload)
    workload = trial.workload if trial else WORKLOADS[args.workload].with_model_in(args.data)
    args.steps = args.steps or (trial or workload).steps
    return args, replace(workload, batch_size=args.batch_size or workload.batch_size)


def model_settings(switches: list[str]) -> dict:
    return {"attn_implementation": "flash_attention_2"} if "flash" in switches else {}
