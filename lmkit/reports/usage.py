"""The code in a model card that loads an exported model, and runs it on one input."""

from lmkit.checkpoints.hf.exporting import class_ending, label_settings, layout_for_export
from lmkit.checkpoints.hf.peft_exporting import base_of
from lmkit.models.bundle import Bundle
from lmkit.tasks.base import task_of
from lmkit.tasks.common.sequence_level import SequenceState
from lmkit.tasks.finetuning.reranking import is_reranker
from lmkit.tasks.generative import GenerativeTask

_TEXT, _QUESTION = "The parcel came on Monday.", "When did it come?"
_CHOICES = ["It was early.", "It was lost."]


def usage_example(bundle: Bundle, to: str) -> str:
    ways = {"lmkit": _with_lmkit, "onnx": _with_onnx_runtime}
    return "\n".join(ways[to](bundle) if to in ways else _with_transformers(bundle, to == "peft"))


def _texts(bundle: Bundle) -> tuple[str, ...]:
    is_pair = is_reranker(bundle) or SequenceState.of(bundle).texts == 2
    return (_QUESTION, _TEXT) if is_pair or bundle.metadata.task == "span-qa" else (_TEXT,)


def _writes(bundle: Bundle) -> bool:
    can_write = bundle.config.causal or bundle.config.decoder_layers or bundle.metadata.generation
    return (
        bool(can_write)
        and "vocabulary" in bundle.metadata.heads
        and bundle.family.can_decode
        and (isinstance(task_of(bundle), GenerativeTask))
    )


def _with_lmkit(bundle: Bundle) -> list[str]:
    texts, heads = _texts(bundle), bundle.metadata.heads
    if _writes(bundle):
        call = f"generate({_TEXT!r})"
    elif bundle.metadata.task == "multiple-choice":
        call = f"predict({(_TEXT, _CHOICES)!r})"
    elif heads.keys() & {"classifier", "probe", "tagger", "span"}:
        call = f"predict({texts if texts[1:] else texts[0]!r})"
    else:
        call = f"encode({_TEXT!r})"
    return ["import lmkit", "", 'model = lmkit.load(".")', f"print(model.{call})"]


def _with_onnx_runtime(bundle: Bundle) -> list[str]:
    texts, has_choices = _texts(bundle), bundle.metadata.task == "multiple-choice"
    batch = (
        [(_TEXT, each) for each in _CHOICES] if has_choices else [texts if texts[1:] else texts[0]]
    )
    rows = "[columns[x.name]]" if has_choices else "columns[x.name]"
    return [
        "import numpy as np",
        "from onnxruntime import InferenceSession",
        "from tokenizers import Tokenizer",
        "",
        'session = InferenceSession("model.onnx")',
        'tokenizer = Tokenizer.from_file("tokenizer.json")',
        'if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later',
        "    tokenizer = tokenizer.compile()",
        f"batch = tokenizer.encode_batch({batch!r})",
        "columns = {",
        '    "input_ids": [each.ids for each in batch],',
        '    "attention_mask": [each.attention_mask for each in batch],',
        '    "token_type_ids": [each.type_ids for each in batch],',
        "}",
        f"inputs = {{x.name: np.array({rows}, np.int64) for x in session.get_inputs()}}",
        "for output, values in zip(session.get_outputs(), session.run(None, inputs)):",
        "    print(output.name, values)",
    ]


def _with_transformers(bundle: Bundle, is_adapter: bool) -> list[str]:
    task, writes = bundle.metadata.task, _writes(bundle)
    if task == "embedding" and bundle.family.is_encoder and not is_adapter:
        load = ["from sentence_transformers import SentenceTransformer", ""]
        return [*load, f'print(SentenceTransformer(".").encode({_TEXT!r}))']
    ending = class_ending(bundle, layout_for_export(bundle))
    if writes:
        ending = "ForSeq2SeqLM" if bundle.config.decoder_layers else "ForCausalLM"
    auto = "AutoModel" + ending * (ending != "Model")
    lines = [
        *["from peft import PeftModel"] * is_adapter,
        f"from transformers import {auto}, AutoTokenizer",
    ]
    lines += ["", 'tokenizer = AutoTokenizer.from_pretrained(".")']
    lines += _adapted(bundle, auto) if is_adapter else [f'model = {auto}.from_pretrained(".")']
    if task == "multiple-choice":
        texts = f"{[_TEXT] * 2!r}, {_CHOICES!r}, padding=True"
    elif task == "tagging":
        lines += [f"words = {[*_TEXT[:-1].split(), '.']!r}"]
        texts = "words, is_split_into_words=True"
    else:
        texts = ", ".join(map(repr, _texts(bundle)))
    return [*lines, f'inputs = tokenizer({texts}, return_tensors="pt")', *_printing(task, writes)]


def _printing(task: str | None, writes: bool) -> list[str]:
    if writes:
        return [
            "ids = model.generate(**inputs, max_new_tokens=20)[0]",
            "print(tokenizer.decode(ids, skip_special_tokens=True))",
        ]
    if task == "tagging":
        return [
            "best = model(**inputs).logits[0].argmax(1).tolist()",
            "for number, word in enumerate(words):",
            "    print(word, model.config.id2label[best[inputs.word_to_tokens(number).start]])",
        ]
    if task in ("classification", "multi-label"):
        scaling = "softmax(1)" if task == "classification" else "sigmoid()"
        return [
            f"scores = model(**inputs).logits.{scaling}[0].tolist()",
            "print(dict(zip(model.config.id2label.values(), scores)))",
        ]
    if task == "multiple-choice":
        return ["print(model(**{name: rows[None] for name, rows in inputs.items()}).logits)"]
    return ["print(model(**inputs))" if task == "span-qa" else "print(model(**inputs)[0])"]


def _adapted(bundle: Bundle, auto: str) -> list[str]:
    name, commit = base_of(bundle)
    settings = {"revision": commit, "id2label": label_settings(bundle).get("id2label")}
    settings["ignore_mismatched_sizes"] = bool(settings["id2label"])
    given = "".join(f", {key}={value!r}" for key, value in settings.items() if value)
    lines = [] if commit else ["# Name the folder that holds the base model here."]
    lines += [f"base = {auto}.from_pretrained({name!r}{given})"]
    if bundle.metadata.base["tokens"] < (rows := bundle.config.vocab_size):
        lines += [f"base.resize_token_embeddings({rows})"]
    return [*lines, 'model = PeftModel.from_pretrained(base, ".")']
