"""A plug-in written against the first release. It uses exported names, and what they hand it."""

from dataclasses import dataclass, replace

import numpy as np
import torch

import lmkit

slim = lmkit.ModelConfig(layers=1, decoder_layers=1, width=8, heads=2, ffn_width=12, positions=32)
lmkit.register_architecture("bart-slim")(lmkit.Architecture(slim, {"lr": 5e-3}))


@dataclass(frozen=True)
class ReversalOptions(lmkit.SampleOptions):
    """Reversal"""

    reverse_prob: float = lmkit.option(1.0, "Share of texts to reverse.", minimum=0, maximum=1)


@lmkit.register_task("reversal")
class Reversal(lmkit.Pretraining):
    """An objective that also generates, and has a perplexity."""

    Options = ReversalOptions
    needs_decoder = True

    def prepare(self, train):
        super().prepare(train)
        self.bundle.reconfigure(attention_dropout=0.0)
        self.bundle.purpose.generation |= {"end_token": self.tokenizer["eos"], "max_len": 6}

    def examples(self, columns, phase=0):
        return self.per_chunk(columns, self.build)

    def build(self, corpus, start, end, rng):
        text = corpus.text(start, end)
        return self.sequence(text, -1 if rng.random() < self.options.reverse_prob else 1)

    def sequence(self, text, step):
        target = self.framed(text[::step])
        return lmkit.Sequence(target[:-1], targets=target[1:], source=self.framed(text))

    def search(self, given):
        return replace(super().search(given), no_repeat_ngram=1)

    def prompts(self, inputs, search):
        room = self.length_limit(None, "--none") - 2
        start = np.array([self.tokenizer["bos"]] * 2)
        prompts = [lmkit.Sequence(start, source=self.framed(ids[:room]), read=1) for ids in inputs]
        return prompts, sum(len(ids) > room for ids in inputs)

    def text_of(self, prompt, output):
        return f"{prompt.read}:{super().text_of(prompt, output)}"

    def scored(self, inputs, targets):
        return lmkit.Examples.of([lmkit.Example([self.sequence(ids[:30], -1)]) for ids in inputs])


@lmkit.register_task("first-words")
class FirstWords(lmkit.Task):
    """Classifies a text by its first tokens."""

    schema = lmkit.schema_of("classification")
    metrics = ("errors",)
    compares = "label"
    answer = "label"

    def __init__(self, options, bundle):
        super().__init__(options, bundle)
        bundle.require_roles(*bundle.family.template_roles)

    def training_defaults(self):
        return {"lr": 2e-2} if self.bundle.config.family == "bart" else {}

    def trains(self, name):
        return "positions" not in name

    def prepare(self, train):
        self.bundle.purpose.labels = sorted(set(train["label"].texts()))
        self.bundle.purpose.fitted["tokens"] = 5

    def heads(self):
        return {"classifier": len(self.bundle.purpose.labels)}

    def examples(self, columns, phase=0):
        purpose, texts = self.bundle.purpose, columns["text"]
        numbers = {label: number for number, label in enumerate(purpose.labels)}

        def build(index, rng):
            start = texts[index][: purpose.fitted["tokens"]]
            sequence = self.bundle.family.frame(self.tokenizer, [start])
            label = numbers.get(columns["label"].text(index), 0)
            return lmkit.Example([replace(sequence, read=sequence.read - 1)], label)

        return lmkit.Examples(texts.lengths.clip(max=5) + 2, build, self.has_own_criterion)

    def readout(self, model, states, batch):
        return model.heads["classifier"](model.pooler(states[batch.read_rows]))

    def predict(self, columns, engine):
        found = engine.outputs(self.examples(columns), self.label_shares)
        labels = self.bundle.purpose.labels
        return [{"label": labels[each.argmax()], "share": float(each[0])} for each in found]

    def references(self, columns):
        return [[label] for label in columns["label"].texts()]


@dataclass(frozen=True)
class HingeOptions:
    """Loss"""

    hinge_margin: float = lmkit.option(1.0, "By how much the right label has to lead.", minimum=0)


@lmkit.register_criterion("hinge")
class Hinge(lmkit.Criterion):
    Options = HingeOptions
    fits = ("first-words", "classification")

    def __init__(self, options, readout):
        super().__init__(options, readout)
        self.margin = options.hinge_margin

    @property
    def weights(self):
        return {"hinge_loss": 1.0, "size_loss": 0.1}

    def counts(self, batch):
        return {"hinge_loss": batch.size, "size_loss": len(batch.tokens.ids)}

    def __call__(self, model, states, batch):
        logits = self.readout(model, states, batch)
        hinge = torch.nn.functional.multi_margin_loss(
            logits, batch.labels, margin=self.margin, reduction="sum"
        )
        return {"hinge_loss": hinge, "size_loss": states[:, 0].square().sum()}


@lmkit.register_metric("errors")
class Errors(lmkit.Metric):
    compares = "label"
    keys = ("right", "wrong")
    main = "right"

    def __init__(self, options=None, device=None):
        super().__init__(options, device)

    def statistics(self, outputs, references):
        right = np.array([each in golds for each, golds in zip(outputs, references, strict=True)])
        return np.stack([right, ~right], axis=1).astype(float)

    def notes(self):
        return {"errors_of": "labels"}
