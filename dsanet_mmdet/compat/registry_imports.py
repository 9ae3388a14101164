"""A registry imports any name that it does not know, and has no public way to be told of another location.

Can go when mmengine's `Registry` has an argument for each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

from dsanet_mmdet.compat.patching import patch_attribute


class UnregisteredType(BaseException):
    """Not an `Exception`, which the registry would catch and reword."""


def add_location(registry: Any, module: str) -> None:
    """The registry imports the module at its next lookup."""
    registry._locations = [*registry._locations, module]  # A new list: those without locations share one.
    registry._imported = False


@contextmanager
def forbid_imports_by_name() -> Iterator[None]:
    def refuse(name: str) -> NoReturn:
        raise UnregisteredType(name)

    with patch_attribute(import_module('mmengine.registry.registry'), 'get_object_from_string', refuse):
        yield
