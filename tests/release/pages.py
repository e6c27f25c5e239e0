"""The pages of today's manual and of each release's, and the examples in them."""

import re
import shlex

from tests.support import ROOT

PATHS = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
PATHS += [ROOT / "recipes/README.md", ROOT / "CHANGELOG.md"]
TODAY = {path.name: path.read_text("utf-8") for path in reversed(PATHS)}


def pages_of_release(number):
    text = (ROOT / f"tests/release/manual{number}.md").read_text("utf-8")
    return dict(page.split("\n", 1) for page in re.split("(?m)^## ", text)[1:])


RELEASES = {f"release{number}": pages_of_release(number) for number in (1, 2)}
MANUALS = {"today": TODAY, **RELEASES}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


def commands(page):
    text = "".join(blocks(page, "sh")).replace("\\\n", " ").replace("| lmkit", "\nlmkit")
    found = re.findall(r"^(?:lmkit|torchrun .* lmkit_cli) (.*)", text, re.M)
    return [shlex.split(line, comments=True) for line in found if "--user-dir" not in line]


def examples_to_run(names, examples_in):
    """(manual, page) pairs, without a release's page whose examples are all in today's."""
    return [
        (manual, name)
        for manual, pages in MANUALS.items()
        for name in names
        if name in pages
        if manual == "today"
        or any(each not in examples_in(TODAY.get(name, "")) for each in examples_in(pages[name]))
    ]
