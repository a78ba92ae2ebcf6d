"""Lets Optuna choose the settings, and raytrain train them: python examples/optuna_search.py SPEC TRIALS"""

import math
import sys

import optuna

from raytrain import Client

AT_ONCE = 4


def objective(trial: optuna.Trial) -> float:
    overrides = [
        f"optimizer.lr={trial.suggest_float('optimizer.lr', 1e-4, 3e-2, log=True)}",
        f"optimizer.weight_decay={trial.suggest_float('optimizer.weight_decay', 0, 0.3)}",
    ]
    client = Client()
    run = client.wait(client.submit(sys.argv[1], overrides).id)
    return run.val_loss if run.state == "succeeded" and run.val_loss is not None else math.inf


if __name__ == "__main__":
    study = optuna.create_study()
    study.optimize(objective, n_trials=int(sys.argv[2]), n_jobs=AT_ONCE)
    print(study.best_params, study.best_value)
