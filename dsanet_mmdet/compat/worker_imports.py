"""A worker that is not forked starts without our repairs, and fails when it unpickles one of mmdet's datasets.

That is the default start method on Python 3.14. The data that prepares such a worker gets an entry that imports this
package as it is unpickled. Can go with `missing_ops.py`.
"""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

PACKAGE = __name__.partition('.')[0]


class DeferredCall:
    """Calls `function(argument)` in the process that unpickles it."""

    def __init__(self, function: Callable[[Any], object], argument: object) -> None:
        self.function, self.argument = function, argument

    def __reduce__(self) -> tuple:
        return self.function, (self.argument,)


def import_package_in_workers(spawn: ModuleType) -> None:
    def add_import(get_preparation_data: Callable[..., dict], instance: None, args: tuple, kwargs: dict) -> dict:
        data = get_preparation_data(*args, **kwargs)
        # The package may be importable only through the parent's `sys.path`, which the worker sets later.
        set_path = DeferredCall(spawn.prepare, {'sys_path': data['sys_path']})
        return {**data, PACKAGE: [set_path, DeferredCall(import_module, PACKAGE)]}

    wrap_function_wrapper(spawn, 'get_preparation_data', add_import)
