"""The languages that a multilingual model reads and writes, as the user chooses them."""

from dataclasses import asdict, dataclass

from lmkit.errors import LmkitError
from lmkit.options import flag, option


@dataclass(frozen=True)
class LanguageOptions:
    """Languages (of a fairseq data folder, or mBART's tokens)"""

    source_lang: str | None = option(None, "The language to read.", aliases=("-s",))
    target_lang: str | None = option(None, "The language to write.", aliases=("-t",))

    def among(self, known: list[str]) -> dict[str, str]:
        """Those that were given, as the model spells them. `de` stands for `de_DE`."""
        spellings = {code.partition("_")[0]: code for code in known}
        spellings |= {code.lower(): code for code in known}
        chosen: dict[str, str] = {}
        for name, given in asdict(self).items():
            if given and not (code := spellings.get(given.lower().replace("-", "_"))):
                raise LmkitError(f"{flag(name)} {given}: the model has only {', '.join(known)}")
            chosen |= {name: str(code)} if given else {}
        return chosen
