"""All that lmkit knows of earlier releases: what their files lack, and what their runs relied on.

A run's `edition` is the number of the release that began it.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from lmkit.data.examples import Examples
from lmkit.data.store import DataFolder
from lmkit.models.bundle import Bundle, hash_tensors
from lmkit.nn.config import ModelConfig
from lmkit.runtime.lazy_weights import values_of

EDITION = 3
_TASKS_THAT_CUT = (
    *("classification", "regression", "multi-label", "few-shot", "embedding"),
    *("multiple-choice", "seq2seq", "translation"),
)


def upgrade_metadata(saved: dict[str, Any], config: ModelConfig) -> dict[str, Any]:
    """Releases 1 and 2 did not note --fast, but it leaves these three parts in a model.

    They cut long texts unless told otherwise.
    """
    if "fast" not in saved and saved.get("task") in _TASKS_THAT_CUT:
        saved = saved | {"options": {"long_texts": "cut"} | saved.get("options", {})}
    return {"fast": config.rotary and config.gated_ffn and config.pre_norm} | saved


def protocol_of(data: DataFolder) -> dict[str, Any]:
    """A public set keeps its paper's cuts, as do the folders of fairseq and of releases 1 and 2."""
    return {"long_texts": "cut"} if data.dataset or not data.is_for_whole_texts else {}


def upgrade_training_state(saved: dict[str, Any]) -> dict[str, Any]:
    return {"edition": 1} | saved


def upgrade_run_record(saved: dict[str, Any]) -> dict[str, Any]:
    """Releases 1 and 2 noted no provenance, and not which of a run's options were the user's."""
    noted = saved.get("identity", {}) | saved.get("settings", {})
    options = {x: noted[x] for x in noted if " " not in x and x != "route_to_model"}
    lacking = {"identity": {}, "given": options, "options": options, "revisions": {}}
    return lacking | {"sessions": [], "validation": {}} | saved


def digests_of(bundle: Bundle, as_lora_base: bool = False) -> Iterator[str]:
    """Each digest that a stored file may have for this model, starting with today's.

    Release 1 hashed the last row of each matrix in the stack. Release 2 added a sample of rows.
    """
    yield bundle.digest()
    stack, weights = (x.state_dict(keep_vars=True) for x in (bundle.model.stack, bundle.model))
    last_rows = hash_tensors(values_of(x)[-1] for x in stack.values() if x.ndim > 1)[:16]
    left_out = ("pooler.", "heads.") if as_lora_base else ("pooler.",)
    kept = (values_of(weights[name]) for name in sorted(weights) if not name.startswith(left_out))
    yield last_rows + hash_tensors(x[:: max(len(x) // 8, 1)] for x in kept)[:16]
    yield last_rows


def defaults_of_run(record: Mapping[str, Any], edition: int) -> dict[str, Any]:
    """The defaults that a run began with and has to keep, where today's differ."""
    if edition >= EDITION:
        return {}
    settings = record["settings"]
    kept = {"lr": settings["lr"], "embedding_lr_scale": settings.get("embedding_lr_scale", 1.0)}
    kept["head_lr"] = None
    if record["identity"].get("criterion") == "triplet":
        kept["criterion"] = "triplet"
    return kept | ({"fewest_updates": 0} if edition == 1 else {})


def in_order_of_edition(examples: Examples, edition: int) -> Examples:
    """Release 1 shuffled an array of all the examples, however many they were."""
    return replace(examples, sizes=examples.sizes[:]) if edition == 1 else examples


def best_logged_validation(
    lines: Iterable[dict[str, Any]], metric: str, update: int, best: float | None
) -> dict[str, Any] | None:
    """The log line of checkpoint_best, which releases 1 and 2 did not store beside it.

    `best` is the score as of checkpoint_last's `update`. Of equal scores they kept the first.
    """
    scored = (line for line in lines if line.get(metric) is not None)
    candidates = [line for line in scored if line["update"] > update or line[metric] == best]
    sign = -1 if metric.endswith("loss") else 1
    return max(candidates, key=lambda line: sign * line[metric], default=None)
