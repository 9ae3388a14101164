"""The error that our commands print as one message, without a traceback."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches


class UserError(ValueError):
    """An error that the user can correct. The message names the cause and the remedy."""


class ResultWarning(UserWarning):
    """A result may be inaccurate, for a reason that the user can correct."""


@contextmanager
def translate_config_errors(section: str) -> Iterator[None]:
    """Within this context, convert OpenMMLab's errors for a bad type, argument or value in `section`."""
    try:
        yield
    except UserError:
        raise
    except (AssertionError, KeyError, TypeError, ValueError) as error:
        cause = error.args[0] if error.args else type(error).__name__
        raise UserError(f"The config's {section} cannot be built: {cause}") from error


def format_truncated(items: Iterable[object], limit: int = 5, separator: str = ', ') -> str:
    """Join the first `limit` of `items` with `separator`, and count the rest."""
    texts = [str(item) for item in items]
    more = [f'and {len(texts) - limit:,} more'] if len(texts) > limit else []
    return separator.join(texts[:limit] + more)


def format_enumeration(items: Sequence[str]) -> str:
    """Return `items` as 'a, b and c'."""
    return ' and '.join(filter(None, [', '.join(items[:-1]), *items[-1:]]))


def suggest_nearest(name: str, candidates: Iterable[str]) -> str:
    """Return the one of `candidates` whose spelling is closest to `name`."""
    by_spelling = {candidate.casefold(): candidate for candidate in candidates}
    return by_spelling[get_close_matches(name.casefold(), by_spelling, n=1, cutoff=0)[0]]
