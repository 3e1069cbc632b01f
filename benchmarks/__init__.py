"""Milepost beside its peers. Each figure is a ratio of two measurements of one run (docs/reference/performance.md)."""

import os

# No peer may report to its makers, or look for them.
os.environ.update(
    {
        "DO_NOT_TRACK": "1",
        "GRADIO_ANALYTICS_ENABLED": "False",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "1",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
    }
)
