"""`mpt recipes`."""

import os
import re
import shutil
from pathlib import Path
from typing import Annotated

import typer

from mpt.errors import require, require_choice


def recipes(
    name: Annotated[str | None, typer.Argument(help="A recipe to copy out.")] = None,
    folder: Annotated[Path, typer.Argument(help="Where to put it.")] = Path(),
) -> None:
    """List the recipes, or copy one out with its data and code."""
    from mpt.config.settings import RECIPES, recipe_names

    if name is None:
        width = max(map(len, recipe_names()))
        for each in recipe_names():
            first_line = (RECIPES / f"{each}.yaml").read_text().splitlines()[0]
            print(f"{each:{width}} {first_line.removeprefix('# ')}")
        return
    require_choice("recipe", name, recipe_names())
    recipe = RECIPES / f"{name}.yaml"
    referenced = re.findall(r"\$\{here\}/([\w.]+)", recipe.read_text())
    files = [recipe.name, *dict.fromkeys(referenced)]
    for file in files:
        require(not os.path.lexists(folder / file), f"{folder / file} exists already. Name another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        source = RECIPES / file
        if source.is_dir():
            shutil.copytree(source, folder / file)
        else:
            shutil.copyfile(source, folder / file)
        print(folder / file)


def add_to(app: typer.Typer) -> None:
    app.command()(recipes)
