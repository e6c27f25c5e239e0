"""GPT-1, BERT and BART: pre-train, fine-tune, generate and score. See docs/api.md."""

import importlib
from typing import Any

__version__ = "0.3.0"

# Each name is imported when it is first used, so that `lmkit --help` does not wait for torch.
_HOMES = {
    "LmkitError": "errors",
    "load": "pipeline.loaded_model",
    "LoadedModel": "pipeline.loaded_model",
    "preprocess": "commands.preprocess",
    "pretrain": "commands.pretrain",
    "finetune": "commands.finetune",
    "generate": "commands.generate",
    "score": "commands.score",
    "predict": "commands.predict",
    "search": "commands.search",
    "serve": "commands.serve",
    "convert": "commands.convert",
    "inspect": "commands.inspect",
    "register_architecture": "registry",
    "register_criterion": "registry",
    "register_family": "registry",
    "register_metric": "registry",
    "register_noise": "registry",
    "register_task": "registry",
    "load_plugins": "plugins",
    "option": "options",
    "Architecture": "models.sizes",
    "Family": "models.family",
    "Template": "models.family",
    "family_named": "models.building",
    "HfLayout": "models.hf_layout",
    "AttentionRule": "nn.attention",
    "ModelConfig": "nn.config",
    "Criterion": "criteria.base",
    "Metric": "metrics.base",
    "Task": "tasks.base",
    "TaskState": "tasks.base",
    "Pretraining": "tasks.pretraining.base",
    "SampleOptions": "tasks.pretraining.base",
    "Noise": "data.noise",
    "NoisedText": "data.noise",
    "schema_of": "tasks.schema",
    "Batch": "data.examples",
    "Example": "data.examples",
    "Examples": "data.examples",
    "Sequence": "data.examples",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lmkit' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lmkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
