"""mmengine's `MLflowVisBackend` crashes today's MLflow in two ways.

It passes on names such as `AR@100`, which MLflow refuses. And without a `tracking_uri` it logs to local files, for
which MLflow now wants leave. Can go when mmengine sees to both.
"""

import os
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper


def repair(backends: ModuleType) -> None:
    wrap_function_wrapper(backends, 'MLflowVisBackend._init_env', _allow_file_store)
    wrap_function_wrapper(backends, 'MLflowVisBackend.add_scalars', _sanitize_metric_names)


def _allow_file_store(start: Callable, backend: Any, args: tuple, kwargs: dict) -> Any:
    if backend._tracking_uri is None:
        os.environ.setdefault('MLFLOW_ALLOW_FILE_STORE', 'true')
    return start(*args, **kwargs)


def _sanitize_metric_names(add_scalars: Callable, backend: Any, args: tuple, kwargs: dict) -> Any:
    def call(scalar_dict: dict, *rest: Any, **options: Any) -> Any:
        names = (re.sub(r'[^\w./ -]', '_', name.replace('@', '_at_')) for name in scalar_dict)
        return add_scalars(dict(zip(names, scalar_dict.values(), strict=True)), *rest, **options)

    return call(*args, **kwargs)
