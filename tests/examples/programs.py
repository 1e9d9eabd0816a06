"""The examples, imported as a script would import its neighbours."""

import importlib
import pathlib
import sys

FOLDER = pathlib.Path(__file__).parents[2] / "examples"


def load(name):
    sys.path.insert(0, str(FOLDER))
    try:
        return importlib.import_module(name)
    finally:
        sys.path.remove(str(FOLDER))
