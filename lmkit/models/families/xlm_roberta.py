"""XLM-RoBERTa (Conneau et al., 2020): RoBERTa with one vocabulary for a hundred languages."""

from dataclasses import replace

from lmkit.models.families.roberta import Roberta, RobertaLayout
from lmkit.registry import register_family


class XlmRobertaLayout(RobertaLayout):
    model_type, class_prefix, tokenizer_class = "xlm-roberta", "XLMRoberta", "XLMRobertaTokenizer"
    defaults = replace(RobertaLayout.defaults, family="xlm-roberta")


@register_family("xlm-roberta")
class XlmRoberta(Roberta):
    hf_layouts = (XlmRobertaLayout(),)
