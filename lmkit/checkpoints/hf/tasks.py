"""What a Hugging Face model was fine-tuned for, from its config and the files beside it."""

from collections import Counter
from dataclasses import replace

from lmkit.checkpoints.hf.files import HfFiles
from lmkit.checkpoints.hf.sentence_transformers import default_prompt, import_embedding
from lmkit.errors import LmkitError
from lmkit.models.bundle import Metadata
from lmkit.models.family import Family
from lmkit.progress import log
from lmkit.tasks.common.sequence_level import SequenceState
from lmkit.tasks.finetuning.tagging import TaggingState

_MOST_UNNAMED_LABELS = 1 << 18


def _classifier(labels: list[str], problem: str | None) -> Metadata:
    heads = {"classifier": len(labels)}
    if problem == "multi_label_classification":
        return Metadata("multi-label", {"symmetric": False}, heads, labels)
    if len(labels) == 1 or problem == "regression":
        return Metadata("regression", {"symmetric": False}, heads, labels if labels[1:] else [])
    return Metadata("classification", heads=heads, labels=labels)


def fine_tuned_for(files: HfFiles, family: Family) -> Metadata | None:
    config = files.config
    kind = files.architecture.partition("For")[2]
    count = min(config.get("num_labels", 2), _MOST_UNNAMED_LABELS)
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
    labels = [str(names[str(number)]) for number in range(len(names))]
    # Results are keyed by name.
    repeated = {name for name, times in Counter(labels).items() if times > 1}
    labels = [f"{name}#{n}" if name in repeated else name for n, name in enumerate(labels)]
    if kind == "SequenceClassification":
        prompt = default_prompt(files) if files.find("modules.json") else ""
        classifier = _classifier(labels, config.get("problem_type"))
        return replace(classifier, task_state=SequenceState(prompt=prompt).stored())
    if kind == "TokenClassification":
        # Whether a word gets a space before it is up to its tokenizer, as in transformers.
        state = TaggingState(bare_words=True).stored()
        return Metadata("tagging", {}, {"tagger": len(labels)}, labels, task_state=state)
    if kind == "QuestionAnswering":
        return Metadata("span-qa", heads={"span": 2})
    if kind == "MultipleChoice":
        return Metadata("multiple-choice", heads={"classifier": 1})
    if files.find("modules.json"):
        try:
            return import_embedding(files, family)
        except LmkitError as error:
            if family.is_encoder and not kind:
                raise
            log.warning("%s is read as a plain language model, as %s", files.name, error)
    return None
