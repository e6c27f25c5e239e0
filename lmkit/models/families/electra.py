"""ELECTRA (Clark et al., 2020): BERT's blocks with no pooler, trained to detect replaced tokens."""

from copy import copy
from dataclasses import asdict, dataclass, replace

from torch import nn

from lmkit.models.families.bert import BERT, BertLayout, BertLike
from lmkit.models.family import named_layers, two_layer_classifier
from lmkit.models.hf_layout import TOKEN_HEADS, HfLayout
from lmkit.models.sizes import resized
from lmkit.nn.config import ModelConfig
from lmkit.options import option
from lmkit.registry import register_family


@dataclass(frozen=True)
class ElectraConfig(ModelConfig):
    table_width: int = option(128, "Size of a token's vector.", minimum=1, maximum=1 << 17)


class ElectraLayout(BertLayout):
    model_type, class_prefix, prefix = "electra", "Electra", "electra."
    lm_class_suffix, published_task = "ForCausalLM", "masked-lm"
    defaults = replace(resized(ElectraConfig(**asdict(BERT)), 12, 256), family="electra")
    settings = BertLayout.settings | {"table_width": "embedding_size"}
    fixed = BertLayout.fixed | {
        "summary_type": "first",
        "summary_activation": "gelu",
        "summary_use_proj": True,
    }
    ignored_settings = ("summary_last_dropout",)
    modules = BertLayout.modules | {"stack.input_projection": "embeddings_project"}
    heads = TOKEN_HEADS | {
        "heads.vocabulary": "generator_lm_head",
        "heads.vocabulary.transform.dense": "generator_predictions.dense",
        "heads.vocabulary.transform.norm": "generator_predictions.LayerNorm",
        "heads.classifier.dense": "classifier.dense",
        "heads.classifier.output": "classifier.out_proj",
    }

    def for_model(self, config: ModelConfig, task: str | None) -> HfLayout:
        layout = copy(self)
        if task == "multiple-choice":
            layout.heads = {
                "heads.classifier.dense": "sequence_summary.summary",
                "heads.classifier.output": "classifier",
            }
        return layout


@register_family("electra")
class Electra(BertLike):
    Config, hf_layouts = ElectraConfig, (ElectraLayout(),)
    config: ElectraConfig
    objective = "replaced-token-detection"
    finetuning = BertLike.finetuning | {"lr": 5e-5}

    @property
    def table_width(self) -> int:
        return self.config.table_width

    def input_projection(self) -> nn.Module:
        width = self.config.width
        return nn.Identity() if width == self.table_width else self.linear(self.table_width, width)

    def transform(self) -> nn.Module:
        return named_layers(
            **dict(super().transform().named_children()) | {"activation": nn.GELU()}
        )

    def classifier_head(self, outputs: int) -> nn.Module:
        return two_layer_classifier(self.config, outputs, nn.GELU(), drops_input=True)
