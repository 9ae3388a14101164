"""The common representation of all annotation formats, and their shared parsers."""

import json
import math
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree, EntitiesForbidden

from dsanet_mmdet.data.coco_json import normalize_class_name
from dsanet_mmdet.data.geometry import Corners
from dsanet_mmdet.errors import UserError

MAX_LABEL_BYTES = 2**30


class Box(NamedTuple):
    name: str
    corners: Corners
    is_difficult: bool = False


class Picture(NamedTuple):
    path: str
    split: str | None
    boxes: list[Box]
    size: tuple[float, float] = (0, 0)  # As the labels state it, or 0
    in_fractions: bool = False  # Whether the corners are fractions of the image's size


@dataclass
class Labels:
    pictures: list[Picture] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)  # Those that are declared, in their order
    notes: Counter[str] = field(default_factory=Counter)  # What was not used as it stands, and how often


class LabelSet(NamedTuple):
    """A format's files in a tree."""

    files: list[str]  # All on which the result depends, except the images
    read: Callable[[], Labels]
    images: Sequence[str] = ()  # Those that may lie outside the tree
    is_declared: bool = False  # A file says that the set is in this format.


@contextmanager
def locate_parse_errors(path: str, location: str = '') -> Iterator[None]:
    """Within this context, convert parsing errors to a `UserError` that names `path` and `location`."""
    try:
        yield
    except UserError:
        raise
    except EntitiesForbidden as error:
        raise UserError(f'{path} declares XML entities, which are not expanded. Export it without them.') from error
    except (AttributeError, LookupError, TypeError, ValueError, ArithmeticError, ParseError, RecursionError) as error:
        cause = f'it has no {error.args[0]!r}' if isinstance(error, KeyError) else error
        raise UserError(f'{path}{location and ", "}{location}: {cause}. Correct it, or export it again.') from error


def read_bytes(path: str) -> bytes:
    """Return the content of `path`, which may have up to `MAX_LABEL_BYTES`."""
    if os.path.getsize(path) > MAX_LABEL_BYTES:
        raise UserError(f'{path} is larger than the limit of {MAX_LABEL_BYTES >> 30} GiB. Split it, or export COCO.')
    with open(path, 'rb') as file:
        return file.read()


def read_text(path: str) -> str:
    """Return the text of `path`, which may be in UTF-8 or UTF-16."""
    with locate_parse_errors(path):
        return (content := read_bytes(path)).decode(json.detect_encoding(content))


def read_xml(path: str) -> Element:
    """Return the root element of the XML file `path`. Entities are refused."""
    with locate_parse_errors(path):
        return ElementTree.fromstring(read_bytes(path).lstrip())


def read_json(path: str) -> Any:
    """Return the content of the JSON file `path`."""
    with locate_parse_errors(path):
        return json.loads(read_bytes(path))


def parse_number(text: Any) -> float:
    """Return `text` as a finite float, or raise ValueError."""
    if text is None or not math.isfinite(value := float(text)):
        raise ValueError(f'a coordinate is {"missing" if text is None else text}')
    return value


def parse_class_name(name: Any) -> str:
    """Return the normalized class `name`, or raise ValueError if it is empty."""
    if not isinstance(name, str | int) or not normalize_class_name(name):
        raise ValueError('an object has no class name')
    return normalize_class_name(name)
