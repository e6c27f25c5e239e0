"""`lmkit.load`: a model to use from Python."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any

from lmkit import progress
from lmkit.loading.runner import Runner, report_cuts
from lmkit.options import UserOptions
from lmkit.readers.inputs import Inputs, ReadOptions


class LoadedModel:
    """Each method takes one input or several, and answers in kind. Threads may share one."""

    def __init__(self, runner: Runner) -> None:
        can_write = runner.task.generates() and "vocabulary" in runner.bundle.trained_for.heads
        self._runner, self._engine = runner, runner.build_engine(generating=can_write)

    def generate(self, inputs: str | Iterable[str], **options: Any) -> Any:
        """A text for each input; with `nbest`, a list of them. Takes the search options."""
        given, runner = UserOptions(options), self._runner
        search = runner.search_settings(given)
        given.finish("generate")
        texts, cuts = _listed(inputs), Counter[str]()
        ids = runner.generating_task.encode_inputs(texts)
        found = runner.generate_from_ids(ids, 0, search, self._engine, cuts)
        report_cuts(cuts, len(texts))
        results = [
            [output.text for output in outputs] if "nbest" in given.values else outputs[0].text
            for outputs in found
        ]
        return results[0] if isinstance(inputs, str) else results

    def predict(self, inputs: Any, task: str | None = None, **options: Any) -> Any:
        """What `lmkit predict` writes, for one input, or for a list or array of them.

        An input is a text, a tuple of two, or a dictionary like a line of a JSON Lines file.
        """
        given, several = UserOptions(options), not isinstance(inputs, str | tuple | dict)
        chosen = self._runner.predicting_task(task, given)
        given.finish(f"predicting with the task {chosen.name}")
        with tempfile.TemporaryDirectory() as folder, progress.quiet():
            path = Path(folder, "inputs.jsonl")
            rows = map(_as_row, inputs if several else [inputs])
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            trained_columns = tuple(self._runner.bundle.trained_for.columns)
            source = Inputs(
                ReadOptions(), (str(path),), answers="ignored", trained_columns=trained_columns
            )
            records = list(chosen.schema.read(source))
        found = chosen.predict_records(records, self._engine)
        return found if several else found[0]

    def score(
        self, inputs: str | Iterable[str], targets: str | Iterable[str] | None = None
    ) -> dict[str, float]:
        """The perplexity of the inputs, or of targets given those inputs."""
        return self._runner.perplexity(
            _listed(inputs), None if targets is None else _listed(targets), self._engine
        )


def _as_row(given: str | tuple[str, str] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(given, str):
        return {"text": given}
    return given if isinstance(given, dict) else dict(zip(("text1", "text2"), given, strict=True))


def _listed(inputs: str | Iterable[str]) -> list[str]:
    return [inputs] if isinstance(inputs, str) else list(inputs)


def load(model: str | PathLike[str] | list[str], **options: Any) -> LoadedModel:
    """Load anything that `--model` takes. Options: device, precision, batch_size, max_tokens."""
    given = UserOptions(options | {"model": model})
    runner = Runner(given)
    given.finish("load")
    return LoadedModel(runner)
