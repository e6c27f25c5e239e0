"""CamemBERT (Martin et al., 2020): RoBERTa for French, trained by masking whole words."""

from dataclasses import replace

from lmkit.models.families.roberta import Roberta, RobertaLayout
from lmkit.registry import register_family


class CamembertLayout(RobertaLayout):
    model_type, class_prefix, tokenizer_class = "camembert", "Camembert", "CamembertTokenizer"
    defaults = replace(RobertaLayout.defaults, family="camembert")


@register_family("camembert")
class Camembert(Roberta):
    hf_layouts = (CamembertLayout(),)
    task_defaults = {"masked-lm": {"mask_whole_words": True}}
