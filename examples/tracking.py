"""Logging to Weights & Biases and to MLflow, both into the working directory. It needs `wandb` and `mlflow`.

python examples/tracking.py
"""

from typing import Any

import mlflow
import wandb

import troupe

settings: dict[str, Any] = {"steps": "50k", "seed": 1, "log": {"every": "10k"}}


def log(_: troupe.Run, metrics: dict[str, Any]) -> None:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, (int, float))}
    board.log(numbers, step=metrics["step"])
    mlflow.log_metrics(numbers, step=metrics["step"])


mlflow.set_tracking_uri("sqlite:///mlflow.db")
with wandb.init(project="troupe", config=settings, mode="offline") as board, mlflow.start_run():
    mlflow.log_params(settings)
    run = troupe.train("CartPole-v1", callback=log, **settings)
    mlflow.log_artifact(str(run.path / "policy.safetensors"))
