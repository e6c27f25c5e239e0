"""The editable form of a bundle, which training uses. Nothing else ever changes a bundle."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, fields, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from lmkit.errors import LmkitError
from lmkit.models.adapters import LoraOptions
from lmkit.models.building import (
    checked_config,
    family_of,
    initialise,
    meta_model,
    model_from_weights,
)
from lmkit.models.bundle import Bundle, Metadata
from lmkit.models.heads import make_head
from lmkit.models.model import Model
from lmkit.nn.block import Block
from lmkit.nn.config import ModelConfig
from lmkit.nn.lora import adapted_layers
from lmkit.nn.stack import Stack
from lmkit.progress import log
from lmkit.runtime.lazy_weights import read_weights
from lmkit.tokenization.tokenizer import Tokenizer


class Draft(Bundle):
    """A bundle whose settings, heads, special tokens and adapters can be changed."""

    model: Model
    tokenizer: Tokenizer
    __setattr__ = object.__setattr__

    @classmethod
    def of(cls, bundle: Bundle) -> Self:
        """A draft that takes over the bundle's parts, without copying them."""
        read_weights(bundle.model)
        return cls(*(getattr(bundle, each.name) for each in fields(Bundle)))

    @classmethod
    def new(cls, config: ModelConfig, tokenizer: Tokenizer) -> Self:
        sizes = {"vocab_size": len(tokenizer), "source_vocab_size": len(tokenizer.source or ())}
        model = meta_model(checked_config(asdict(config) | sizes), {})
        initialise(model, family_of(config))
        return cls(model, tokenizer, Metadata())

    def reconfigure(self, **changes: Any) -> None:
        """Change settings that no weights depend on, but for a BiLSTM's, which is then dropped."""
        config = replace(self.config, **changes)
        if config.output_layers != self.config.output_layers:
            heads = self.metadata.heads
            self.use_heads({name: size for name, size in heads.items() if name != "bilstm"})
        self.rebuild(config, self.model.state_dict())

    def add_source_encoder(self, layers: int) -> None:
        """Add an embedding and layers for the source vocabulary that the tokenizer was given."""
        size = len(self.tokenizer.for_sources)
        config = replace(self.config, source_vocab_size=size, source_layers=layers)
        encoder = meta_model(config, {}).get_submodule("source")
        initialise(encoder, self.family)
        self.rebuild(config, self.model.state_dict() | encoder.state_dict(prefix="source."))

    def reset_blocks_after(self, count: int) -> None:
        """Give random weights to all but the first `count` blocks of each stack."""
        stacks = [module for module in self.model.children() if isinstance(module, Stack)]
        if any(len(stack.blocks) < stack.depth for stack in stacks):
            raise LmkitError("--pretrained-layers does not apply to layers that share a block")
        if count > (depth := max(stack.depth for stack in stacks)):
            raise LmkitError(f"--pretrained-layers {count} is more than the model's {depth}")
        for name, module in self.model.named_modules():
            if isinstance(module, Block) and int(name.rpartition(".")[2]) >= count:
                initialise(module, self.family, f"{name}.")
        log.info("newly initialised: the blocks after the first %d", count)

    def as_base(self, name: str, gets_tokens: bool) -> dict[str, Any]:
        """An adapter's record of this model. Take it before a task adds tokens or heads.

        New tokens take any spare rows at the table's end, which then belong to the adapter.
        """
        rows = self.config.vocab_size
        return {
            "name": name,
            "digest": self.digest(),
            "tokens": min(rows, len(self.tokenizer)) if gets_tokens else rows,
            "trains_new_tokens": gets_tokens,
            "lacks_vocabulary_head": "vocabulary" not in self.metadata.heads,
        }

    def attach_adapters(self, options: LoraOptions, base: dict[str, Any]) -> None:
        self.metadata.base = base
        (config := options.apply(self.config)).check()
        weights = self.model.state_dict()
        for path, layer in adapted_layers(meta_model(config, {})).items():
            weights |= {f"{path}.{name}": weight for name, weight in layer.fresh_adapters().items()}
        self.rebuild(config, weights)

    def require_roles(self, *roles: str) -> None:
        """Add the special tokens that a task needs and the model lacks."""
        if not (missing := [role for role in roles if not self.has_role(role)]):
            return
        for role in missing:
            if role not in self.tokenizer.ids:
                self.tokenizer.add_role(role)
        spellings = [self.tokenizer.roles[role] for role in missing]
        log.info("newly initialised: the tokens %s", " ".join(spellings))
        if (extra := len(self.tokenizer) - self.config.vocab_size) > 0:
            noise = torch.empty(extra, self.family.table_width)
            self.family.initialise_matrix("embedding.weight", noise)
            self._grow_tables()
            self.model.embedding.weight.detach()[-extra:] += noise

    def adopt_tokenizer(self, extended: Tokenizer) -> None:
        """Take a tokenizer that has more tokens. Each starts as the mean of its old pieces."""
        old, self.tokenizer = self.tokenizer, extended
        new_ids, anchor = range(len(old), len(extended)), old.encode(["a"])[0][-1]
        pieces = old.encode([extended.decode_after(anchor, [token]) for token in new_ids])
        for table in self._grow_tables():
            for token, own in zip(new_ids, pieces, strict=True):
                table[token] = table[own or [anchor]].mean(0)
        log.info("added %d tokens, each from the vectors of its old pieces", len(new_ids))

    def _grow_tables(self) -> list[Tensor]:
        """Gives each token a row. Returns all the weights that have one for each token."""
        weights, size = self.model.state_dict(), self.config.vocab_size
        larger = meta_model(replace(self.config, vocab_size=size + 1), self.metadata.heads)
        names = [name for name, x in larger.state_dict().items() if x.shape != weights[name].shape]
        extra = max(len(self.tokenizer) - size, 0)
        for name in names:
            # GPT-2's logits all lie far below 0, where a row of zeros would outscore every word.
            mean = weights[name].mean(0, keepdim=True)
            weights[name] = torch.cat([weights[name], *[mean] * extra])
        self.rebuild(replace(self.config, vocab_size=size + extra), weights)
        return [weights[name] for name in names]

    def use_heads(self, wanted: dict[str, int], afresh: tuple[str, ...] = ()) -> None:
        """Keep the heads that a task needs, make those that are missing, and drop the others."""
        heads, trained = nn.ModuleDict(), self.metadata.task is not None
        for name, outputs in wanted.items():
            if self.metadata.heads.get(name) == outputs and name not in afresh:
                heads[name] = self.model.heads[name]
                continue
            heads[name] = make_head(self.family, name, outputs)
            initialise(heads[name], self.family)
            self._pass_on_transform(heads[name])
            if trained and list(heads[name].parameters()):
                log.info("newly initialised: the %s head", name)
        self.model.heads, self.metadata.heads = heads, dict(wanted)

    def start_heads_from(self, earlier: nn.Module) -> None:
        """For heads that have gained outputs at their end. The other outputs stay as they were."""
        weights = self.model.heads.state_dict()
        for name, old in earlier.state_dict().items():
            if name in weights and old.ndim and weights[name][: len(old)].shape == old.shape:
                weights[name][: len(old)] = old

    def _pass_on_transform(self, head: nn.Module) -> None:
        """Where all heads begin alike, a new one starts from what the last one learned."""
        for earlier in self.model.heads.values():
            if hasattr(head, "transform") and hasattr(earlier, "transform"):
                head.transform = deepcopy(earlier.transform)

    def rebuild(self, config: ModelConfig, weights: Mapping[str, Tensor]) -> None:
        self.model = model_from_weights(weights, config, self.metadata.heads)
