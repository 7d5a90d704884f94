"""Formatting plans and results for the terminal."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from snugfit.config.recipe import Recipe
from snugfit.errors import listing
from snugfit.records.events import Started
from snugfit.records.results import Forecast, Run, Sweep
from snugfit.records.run_files import OUT_OF_FOLD, REPORT
from snugfit.records.sources import unused_names
from snugfit.reporting.task_info import TaskInfo
from snugfit.system.units import show_duration, show_size

_OPTIMIZER_STATE = {
    "device": None,
    "ram": "optimizer state in RAM",
    "disk": "optimizer state on disk",
}
_SHOWN_IF_SET = (
    *("momentum", "class_weights", "positive_weight", "label_smoothing"),
    *("mask_rate", "layer_decay"),
    *("freeze", "unfreeze_every", "lora", "lora_dropout", "dora", "rslora", "quantize"),
    *("prefix", "max_target_length", "beams", "prompt_name", "allow_no_answer", "beta"),
    *("threshold", "calibrate", "folds", "fold", "group", "split_by_row"),
    *("long", "backward", "hidden_size", "layers", "pool"),
)
_LAST_WEIGHTS = "the last weights, since there are too few validation rows to choose the best by"


def aligned(pairs: dict[str, str]) -> str:
    return "\n".join(f"{name:<8} {text}" for name, text in pairs.items())


def scores_line(scores: dict[str, Any]) -> str:
    return "  ".join(f"{name} {v:.4f}" for name, v in scores.items() if isinstance(v, float))


def scores_beside(record: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """What a run's scores can be compared with, by heading."""
    uncalibrated = (record.get("scores_uncalibrated") or {}).items()
    beside = {
        "baseline": record.get("baseline"),
        "before training": record.get("scores_before"),
        "uncalibrated": {k: was for k, was in uncalibrated if was != record["scores"].get(k)},
    }
    return {heading: scores for heading, scores in beside.items() if scores}


def effective_recipe(record: dict[str, Any], task: type[TaskInfo]) -> dict[str, Any]:
    """The recipe without unset or unused options, and without local paths."""
    recipe, unused = record["recipe"], {"usual_epochs", "embeddings", "chat_template", "teacher"}
    unused |= {"mask_rate", "beta"} - set(task.options)
    unused |= {"betas", "eps"} if recipe["optimizer"] == "sgd" else set()
    return {k: v for k, v in recipe.items() if (v or k == "seed") and k not in unused}


def source_line(source: dict[str, Any]) -> str:
    how = [source["format"], source.get("encoding")]
    how += [f"{key} {source[key]!r}" for key in ("separator", "sheet") if key in source]
    columns = source.get("columns", {}) | source.get("prompt_columns", {})
    if "passages" in source:
        how.append(f"with {source['passages']:,} passages and {source['queries']:,} queries")
    else:
        how += [f"{role} from {name!r}" for role, name in columns.items()]
    if "header_line" in source:
        line = source["header_line"]
        how.append(f"header on line {line}" if line else "no header")
    name = f"{Path(source['file']).name}: " if source["file"] else ""
    return name + ", ".join(filter(None, how))


def unused_line(names: list[str]) -> str:
    return listing(names, most=20)


def start_summary(start: Started) -> str:
    rows, recipe, forecast = start.rows, start.recipe, start.forecast
    counts = f"{rows['train']:,} to train on, {rows['valid']:,} to validate"
    if rows["overlap"]:
        counts += f" ({rows['overlap']:,} with an input that is also trained on)"
    if rows["labels"]:
        counts += f", {rows['labels']:,} labels"
    if mined := rows.get("negatives"):
        counts += f", {mined['mined']:,} hard negatives from {mined['passages']:,} passages"
    if rows["skipped"]:
        counts += f", {rows['skipped']:,} skipped"
    if rows["cut"]:
        counts += f", {rows['cut']:,} cut to {recipe.max_length} tokens"
    epochs = start.steps / recipe.steps_per_epoch(rows["train"])
    lines = {
        "Data": source_line(rows["sources"][0]),
        **({"Unused": unused_line(unused)} if (unused := unused_names(rows["sources"])) else {}),
        "Rows": counts,
        **({"Search": rows["first_stage"]} if rows.get("first_stage") else {}),
        **({"Mix": "; ".join(map(_mix_line, forecast.mix))} if forecast.mix else {}),
        "Model": start.model,
        **({"Teacher": recipe.teacher} if recipe.teacher else {}),
        "Recipe": f"{start.steps:,} steps of {recipe.batch_size} rows ({epochs:.3g} epochs), "
        f"{recipe.optimizer}, lr {recipe.lr:g} {recipe.schedule}, warmup {recipe.warmup:g}, "
        f"weight decay {recipe.weight_decay:g}, clip {recipe.clip:g}, seed {recipe.seed}",
    }
    defaults = Recipe()
    for name in _SHOWN_IF_SET:
        if getattr(recipe, name) != getattr(defaults, name):
            lines["Recipe"] += f", {name.replace('_', ' ')} {getattr(recipe, name)}"
    if recipe.fit_head:
        pooled = ", pooled by their mean" * recipe.mean_pooling
        lines["Head"] = f"new, and fitted before step 1 to the frozen model's vectors{pooled}"
        if not rows["valid"]:
            lines["Rows"] += " (for scores, add --folds 5 or --valid-size 0.2)"
    if not start.keeps_best:
        lines["Keeps"] = _LAST_WEIGHTS
    if forecast.fits:
        lines |= _plan_lines(forecast)
    if start.step:
        lines["Resuming"] = f"after step {start.step:,}"
    return aligned(lines)


def _mix_line(source: dict[str, Any]) -> str:
    use = f"{source['passes']:.2f} passes over {source['rows']:,} rows"
    return f"{100 * source['share']:.3g}% from {source['source']} ({use})"


def _settings_line(forecast: Forecast) -> str:
    start, layout = forecast.recompute_from, "unpadded" if forecast.packed else "padded"
    kept = forecast.kept_tokens
    settings = [
        f"{forecast.device} in {forecast.precision}",
        f"block by block, in chunks of up to {forecast.piece_tokens:,} tokens"
        if forecast.block_major
        else f"{layout} micro-batches of up to {forecast.piece_tokens:,} tokens",
        "CUDA graphs" if forecast.graph_tokens else None,
        "activation checkpointing" if start == 0 else None,
        f"activation checkpointing for rows of {start:,} tokens or more" if start else None,
        _OPTIMIZER_STATE[forecast.moments],
        None if forecast.half_copies else f"no {forecast.precision} copy of the weights",
        f"activations kept for {kept:,} tokens a step" if kept else None,
    ]
    return ", ".join(filter(None, settings))


def _streamed_line(forecast: Forecast) -> str:
    streamed = []
    kinds = {"weights and gradients": forecast.offloaded, "activations": forecast.saved_activations}
    for kind, by_place in kinds.items():
        places = ((name, by_place.get(name.lower())) for name in ("RAM", "disk"))
        if sizes := [f"{show_size(size)} from {name}" for name, size in places if size]:
            streamed.append(f"{kind}: {', '.join(sizes)}")
    return "; ".join(streamed)


def _with_vram(line: str, forecast: Forecast) -> str:
    if not (forecast.vram_bytes and forecast.peak_vram_bytes):
        return line
    return f"{line}, {show_size(forecast.peak_vram_bytes)} of {show_size(forecast.vram_bytes)} VRAM"


def _plan_lines(forecast: Forecast) -> dict[str, str]:
    peaks = f"{show_size(forecast.peak_ram_bytes)} of {show_size(forecast.ram_bytes)} RAM"
    minimum = f"--ram {show_size(forecast.min_ram_bytes)}"
    if forecast.min_vram_bytes:
        minimum += f" --vram {show_size(forecast.min_vram_bytes)}"
    each = forecast.by_device
    if len({(_settings_line(replace(one, device="")), _streamed_line(one)) for one in each}) > 1:
        lines = {f"Plan {n}": _with_vram(_settings_line(one), one) for n, one in enumerate(each)}
        streamed = {f"Streamed {n}": _streamed_line(one) for n, one in enumerate(each)}
    else:
        lines, peaks = {"Plan": _settings_line(forecast)}, _with_vram(peaks, forecast)
        streamed = {"Streamed": _streamed_line(forecast)}
    streamed = {name: line for name, line in streamed.items() if line}
    lines["Memory"] = f"about {peaks} (the least that works is {minimum})"
    lines[""] = ", ".join(f"{use} {show_size(size)}" for use, size in forecast.memory.items())
    lines[""] += " (process 0)" if each else ""
    lines |= streamed
    state_on_disk = any(one.moments == "disk" for one in (forecast, *each))
    if forecast.disk_bytes and (streamed or state_on_disk or forecast.seconds):
        space, written = show_size(forecast.disk_bytes), show_size(forecast.written_bytes)
        lines["Disk"] = f"needs up to {space}, and writes about {written} in all"
    if forecast.seconds is not None:
        lines["Time"] = f"about {show_duration(forecast.seconds)}"
    return lines


def sweep_summary(sweep: Sweep, plot: Path) -> str:
    found = f"--lr {sweep.suggestion:g}" if sweep.suggestion else "nothing: the loss never fell"
    return aligned(
        {
            "Swept": f"{sweep.rates[0]:.1g} to {sweep.rates[-1]:.1g} in {len(sweep.rates)} steps",
            "Plot": str(plot),
            "Try": f"{found} (the default is {sweep.usual:g})",
        }
    )


def _baseline_line(baseline: dict[str, float | None], scores: dict[str, Any]) -> str:
    """In the order of `scores`, so that each stands under its own."""
    ordered = {name: baseline.get(name) for name in scores}
    return f"{scores_line(ordered)} (a guess that ignores the text)"


def evaluation_summary(scores: dict[str, Any]) -> str:
    lines = {f"{scores['rows']:,} rows:": scores_line(scores)}
    if scores["baseline"]:
        lines["Baseline:"] = _baseline_line(scores["baseline"], scores)
    width = max(map(len, lines))
    table = ["", label_table(scores["by_label"])] if scores["by_label"] else []
    return "\n".join([*(f"{name:<{width}} {text}" for name, text in lines.items()), *table])


def _verdict_lines(run: Run) -> dict[str, str]:
    """What shows whether the scores are good."""
    lines = {}
    if run.baseline and run.scores:
        lines["Baseline"] = _baseline_line(run.baseline, run.scores)
    if (was := run.scores_uncalibrated) and was.get("ece") is not None:
        by = f" with a temperature of {run.temperature:.3g}" if run.temperature else ""
        lines["ECE"] = (
            f"{was['ece']:.4f} before calibration, and {run.scores['ece']:.4f}{by or ' after'}"
        )
    return lines | ({"Advice": run.advice} if run.advice else {})


def _fold_lines(run: Run) -> dict[str, str]:
    spreads = {k: f" ± {v:.4f}" for k, v in run.spread.items() if v is not None}
    means = (f"{k} {v:.4f}{spreads.get(k, '')}" for k, v in run.scores.items() if v is not None)
    lines = {"Scores": f"{'  '.join(means)} (over {len(run.folds)} folds)"} | _verdict_lines(run)
    return lines | ({"Answers": str(run.out / OUT_OF_FOLD)} if run.finished else {})


def label_table(by_label: dict[str, dict[str, float]], most: int = 40) -> str:
    """If there are many labels, only those with the lowest F1."""
    shown = [label for label, scores in by_label.items() if scores["support"]]
    rest = [f"and {len(shown) - most:,} labels with a higher F1 (see --json)"] * (len(shown) > most)
    shown = sorted(shown, key=lambda label: by_label[label]["f1"])[:most] if rest else shown
    width = min(max(map(len, ["label", *shown])), 40)
    lines = [f"{'label':<{width}}  precision  recall     f1  support"]
    for label in shown:
        precision, recall, f1, support = by_label[label].values()
        lines.append(
            f"{label[:width]:<{width}}  {precision:9.3f}  {recall:6.3f}  {f1:5.3f}  {support:7,}"
        )
    return "\n".join(lines + rest)


def run_summary(run: Run) -> str:
    out = shlex.quote(str(run.out))
    peaks = f"{show_size(run.peak_ram_bytes)} RAM"
    if run.peak_vram_bytes:
        peaks += f", {show_size(run.peak_vram_bytes)} VRAM"
    steps = f"{run.step:,} of {run.steps:,} steps in {show_duration(run.seconds)}"
    if run.finished and run.step < run.steps:
        steps += ", ended early"
    lines = {"Done" if run.finished else "Stopped": steps, "Peak": peaks}
    if run.recoveries:
        lines["Peak"] += f", {run.recoveries:,} recoveries from running out of memory"
    if run.scores_before:
        lines["Before"] = f"{scores_line(run.scores_before)} (before training)"
    if run.folds:
        return aligned(
            lines
            | _fold_lines(run)
            | ({} if run.finished else {"Next": f"snugfit train --out {out}"})
        )
    if run.scores:
        lines["Scores"] = f"{scores_line(run.scores)} (saved model, step {run.best_step:,})"
    lines |= _verdict_lines(run)
    if run.scores and not run.keeps_best:
        lines["Kept"] = _LAST_WEIGHTS
    if (run.out / REPORT).exists():
        lines["Report"] = str(run.out / REPORT)
    lines["Next"] = f"snugfit predict {out} FILE" if run.finished else f"snugfit train --out {out}"
    return aligned(lines)
