"""Installs `cli/` under the name `lmkit_cli`; the rest of the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["lmkit", "lmkit.*"]), "lmkit_cli"],
    package_dir={"lmkit": "lmkit", "lmkit_cli": "cli"},
    package_data={"lmkit": ["py.typed"], "lmkit_cli": ["help.json"]},
)
