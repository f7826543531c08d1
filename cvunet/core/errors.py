"""Errors that a user can correct. Commands print them without a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class CVUNetError(Exception):
    """An error in the user's input. Its message names the file or setting, cause and remedy."""


class _MultipleErrors(CVUNetError):
    _flattened: Sequence[object]


def raise_errors(subject: str, errors: Sequence[object]) -> None:
    """Raise one `CVUNetError` that lists all `errors` of `subject`. Return if there are none."""
    errors = [leaf for error in errors for leaf in getattr(error, "_flattened", [error])]
    if len(errors) == 1:
        raise CVUNetError(str(errors[0]))
    if errors:
        listing = "".join(f"\n  - {error}" for error in errors)
        combined = _MultipleErrors(f"{subject} has {len(errors)} errors:{listing}")
        combined._flattened = errors
        raise combined


@contextmanager
def collect_errors(errors: list[object]) -> Iterator[None]:
    """Suppress a `CVUNetError` raised in the block, and append it to `errors`."""
    try:
        yield
    except CVUNetError as error:
        errors.append(error.with_traceback(None))


def make_corrupt_file_error(path: object, error: Exception) -> CVUNetError:
    """Return the error for a file at `path` whose reader raised `error`."""
    # A reader's own message may quote the header, which may identify the patient.
    detail = str(error) if isinstance(error, EOFError) else getattr(error, "strerror", None)
    cause = detail or type(error).__name__
    return CVUNetError(
        f"{path} cannot be read; it may be damaged or truncated ({cause}). Copy or export it again."
    )


def make_unknown_name_error(
    kind: str, name: str, known: Iterable[str], location: str = ""
) -> CVUNetError:
    """Return the error for a `name` that is not in `known`, suggesting the closest match."""
    names = sorted(known)
    # 'Dataset007_CSD' has the alias 'CSD', whose typos do not resemble the full name.
    spellings = {known_name.partition("_")[2].casefold(): known_name for known_name in names}
    spellings |= {known_name.casefold(): known_name for known_name in names}
    nearest = difflib.get_close_matches(name.casefold(), spellings, n=1)
    hint = f" Did you mean {spellings[nearest[0]]}?" if nearest else ""
    scope = f" in {location}" if location else ""
    return CVUNetError(
        f"There is no {kind} '{name}'{scope}.{hint} Available: {', '.join(names) or 'none'}."
    )
