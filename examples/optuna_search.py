"""Search for a learning rate with Optuna, which prunes poor trials through a callback.

pip install optuna
python examples/optuna_search.py [DATA MODEL]
"""

import sys
from pathlib import Path

import optuna

import snugfit

small = Path(__file__).with_name("tickets.csv"), "sentence-transformers/all-MiniLM-L6-v2"
data, model = sys.argv[1:] or small


def objective(trial):
    def prune(event):
        if isinstance(event, snugfit.Validated):
            trial.report(event.scores["loss"], event.step)
            if trial.should_prune():
                raise optuna.TrialPruned

    run = snugfit.train(
        data,
        model=model,
        out=f"runs/trial-{trial.number}",
        overwrite=True,
        lr=trial.suggest_float("lr", 1e-6, 1e-3, log=True),
        batch_size=8,
        metric="loss",
        callbacks=[prune],
    )
    return run.scores["loss"]


study = optuna.create_study(
    sampler=optuna.samplers.TPESampler(seed=0),
    pruner=optuna.pruners.MedianPruner(n_startup_trials=2),
)
study.optimize(objective, n_trials=6)
pruned = study.get_trials(states=[optuna.trial.TrialState.PRUNED])
print(f"Best lr {study.best_params['lr']:.1e}, in runs/trial-{study.best_trial.number}")
print(f"Pruned {len(pruned)} of {len(study.trials)} trials")
