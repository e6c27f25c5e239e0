"""The languages that a multilingual model reads and writes, as the user chooses them."""

from dataclasses import asdict, dataclass

from lmkit.errors import LmkitError
from lmkit.options import flag, option, refuse


@dataclass(frozen=True)
class LanguageOptions:
    """Languages (of a fairseq data folder, or a multilingual model)"""

    source_lang: str | None = option(None, "The language to read.", aliases=("-s",))
    target_lang: str | None = option(None, "The language to write.", aliases=("-t",))

    def codes(self, known: list[str], usual: dict[str, str] | None = None) -> dict[str, str]:
        """The chosen languages as `known` spells them: `de` is `de_DE`. `usual` ones fill gaps."""
        if not known:
            refuse([name for name, x in asdict(self).items() if x], "a model with no languages")
        chosen = {}
        for name, given in asdict(self).items():
            wanted = (given or (usual or {}).get(name, "")).lower().replace("-", "_").strip("_")
            bare = {code: code.lower().strip("_") for code in known}
            fitting = [
                code for code in known if wanted in (bare[code], bare[code].partition("_")[0])
            ]
            if len(fitting) == 1:
                chosen[name] = fitting[0]
            elif fitting:
                raise LmkitError(f"{flag(name)} {wanted}: choose one of {', '.join(fitting)}")
            elif given:
                raise LmkitError(f"{flag(name)} {given}: the model has only {', '.join(known)}")
        return chosen
