"""`lmkit.load`: a model to use from Python."""

from collections import Counter
from collections.abc import Iterable
from os import PathLike
from typing import Any, NoReturn

import numpy as np

from lmkit.errors import LmkitError
from lmkit.inference.engine import CacheOptions
from lmkit.inference.settings import LongSourceOptions
from lmkit.loading.passed_inputs import as_list, as_text_list, is_several, read_inputs
from lmkit.loading.perplexity import perplexity
from lmkit.loading.runner import Runner, report_cuts
from lmkit.options import UserOptions
from lmkit.readers.column_names import KNOWN


class LoadedModel:
    """Each method takes one input or several, and answers in kind. Threads may share one."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._engine = runner, runner.build_engine(runner.can_generate, lasting=True)

    def __reduce__(self) -> NoReturn:
        raise LmkitError(
            "a loaded model cannot be sent to another process; call lmkit.load there, "
            "or keep it in a global variable of a process that forks"
        )

    def generate(self, inputs: str | Iterable[str], **options: Any) -> Any:
        """A text for each input; with `nbest`, a list of them. Takes the search options."""
        given, runner = UserOptions(options), self._runner
        search = runner.search_settings(given)
        in_parts = given.take(LongSourceOptions).long_texts == "windows"
        given.finish("generate")
        texts, cuts = as_text_list(inputs, "input"), Counter[str]()
        if in_parts:
            found = runner.generate_in_parts(texts, 0, search, self._engine, cuts)
        else:
            ids = runner.encode_inputs(texts)
            found = runner.generate_from_ids(ids, range(len(ids)), search, self._engine, cuts)
        report_cuts(cuts, len(texts))
        results = [
            [output.text for output in outputs] if "nbest" in given.values else outputs[0].text
            for outputs in found
        ]
        return results if is_several(inputs) else results[0]

    def predict(self, inputs: Any, task: str | None = None, **options: Any) -> Any:
        """What `lmkit predict` writes, for one input, or for a list, array or data frame of them.

        An input is a text, a tuple of texts, or a dictionary like a line of a JSON Lines file.
        """
        if hasattr(inputs, "iloc") and inputs.ndim == 1 and KNOWN & set(map(str, inputs.index)):
            inputs = inputs.to_dict()  # One row of a data frame.
        several = is_several(inputs) and not isinstance(inputs, tuple)
        chosen, records = read_inputs(
            self._runner, as_list(inputs) if several else [inputs], task, options
        )
        found = chosen.predict_records(records, self._engine)
        return found if several or len(found) != 1 else found[0]

    def encode(self, texts: str | Iterable[str], **options: Any) -> np.ndarray:
        """The texts' embeddings, as the rows of a float32 array. One text gives one vector."""
        found = self.predict(as_text_list(texts, "text"), task="embedding", **options)
        vectors = np.array([each["embedding"] for each in found] or np.zeros((0, 0)), np.float32)
        return vectors if is_several(texts) else vectors[0]

    def score(
        self,
        inputs: str | Iterable[str],
        targets: str | Iterable[str] | None = None,
        per_line: bool = False,
    ) -> dict[str, Any]:
        """The perplexity of the inputs, or of targets given those inputs."""
        gold = None if targets is None else as_text_list(targets, "target")
        return perplexity(self._runner, as_text_list(inputs, "input"), gold, self._engine, per_line)


def load(model: str | PathLike[str] | list[str], **options: Any) -> LoadedModel:
    """Load anything that `--model` takes. Options are those for the device and for batches."""
    given = UserOptions(options | {"model": model})
    runner = Runner(given, cache=given.take(CacheOptions))
    given.finish("load")
    return LoadedModel(runner)
