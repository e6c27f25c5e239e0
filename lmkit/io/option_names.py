"""Options' names as users write them in a config file or a sweep, where no parser checks them."""

from collections.abc import Mapping

from lmkit.errors import LmkitError, suggestion
from lmkit.options import Option


def key_of(name: str) -> str:
    """A flag's name with no dashes before it, as in max-update."""
    return name.strip().lstrip("-").lower().replace("_", "-")


def option_named(name: str, declared: Mapping[str, Option], where: str) -> Option:
    """The option that has this name or alias. An error starts with `where`."""
    known = {key_of(x): each for each in declared.values() for x in each.aliases if len(x) > 2}
    known |= {key_of(each.name): each for each in declared.values()}
    if (key := key_of(name)) not in known:
        hint = suggestion(key, known) or " --help lists the options."
        raise LmkitError(f"{where}: this command has no option {name!r}.{hint}")
    return known[key]
