"""Normalizing and validating labels, and encoding them as class indices."""

import collections
import re
import unicodedata
from collections.abc import Hashable, Iterable, Sequence
from decimal import Decimal

import numpy as np

from keras_maxout.datasets.messages import UNSUPPORTED_DATA_HINT

type Label = int | str

# A leading zero marks a code, such as 007, which stays text.
_NUMBER_REGEX = re.compile(
    r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?"
)
_INVISIBLE_CHARACTER_REGEX = re.compile("[\0\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}]")
_KEY_BY_BOOLEAN_LITERAL = {"true": Decimal(1), "false": Decimal(0)}
# The missing-value markers of R, pandas, Weka, databases and spreadsheets.
_MISSING_MARKER_REGEX = re.compile(
    r"|NA|N/A|n/a|<NA>|NaN|nan|NULL|null|\\N|\?|#N/A|#NAME\?|#[A-Z/0]+!"
)
# These are valid classes among text labels, but missing values among numeric labels.
_NUMERIC_MISSING_MARKER_REGEX = re.compile(
    r"(?i)n\.?a\.?|nan|null|none|missing|-?inf|\W+|#.*"
)
# Above this many distinct numbers, labels may be a regression target.
_MAX_UNCHECKED_CLASS_COUNT = 20
# With at least this many numeric labels, a single text label is invalid.
_MIN_NUMERIC_ROWS_FOR_TEXT_OUTLIER = 10
# The thresholds of `reject_regression_target`.
_MIN_ROWS_PER_COMMON_VALUE = 5
_MAX_RARE_VALUE_FRACTION = 0.1
_MAX_UNCHECKED_INDEX_COUNT = 100
_MAX_UNCHECKED_DENSE_VALUE_COUNT = 50


def get_label_key(label: object) -> Hashable:
    """Returns a value that is equal for all representations of one label.

    Examples:
        >>> get_label_key("+1.0") == get_label_key(1) != get_label_key("01")
        True
    """
    text = _INVISIBLE_CHARACTER_REGEX.sub("", unicodedata.normalize("NFC", str(label)))
    text = " ".join(text.split())
    if match := _NUMBER_REGEX.fullmatch(text.replace("\N{MINUS SIGN}", "-")):
        return Decimal(match[0])
    return _KEY_BY_BOOLEAN_LITERAL.get(text.lower(), text)


def is_missing_value(text: str) -> bool:
    """Returns whether `text` is empty, or a marker such as `NA` or `?`."""
    return bool(_MISSING_MARKER_REGEX.fullmatch(text.strip().strip("'")))


def convert_numeric_labels(label_texts: Sequence[str]) -> Sequence[Label | float]:
    """Returns a column of labels as numbers if all of them are, else unchanged.

    Booleans stay text, as do up to `_MAX_UNCHECKED_CLASS_COUNT` distinct non-integers
    such as 0.5 and 1.5. More become floats, which `Dataset.from_arrays` rejects as a
    regression target.
    """
    number_by_text: dict[str, Decimal] = {}
    for text in set(label_texts):
        label_key = get_label_key(text)
        is_boolean = text.lower() in _KEY_BY_BOOLEAN_LITERAL
        if is_boolean or not isinstance(label_key, Decimal) or abs(label_key) >= 2**63:
            return list(label_texts)
        number_by_text[text] = label_key
    if all(number == int(number) for number in number_by_text.values()):
        integer_by_text = {text: int(number) for text, number in number_by_text.items()}
        return [integer_by_text[text] for text in label_texts]
    if len(set(number_by_text.values())) > _MAX_UNCHECKED_CLASS_COUNT:
        return [float(number_by_text[text]) for text in label_texts]
    return list(label_texts)


def find_invalid_label(labels: Iterable[str]) -> str | None:
    """Returns the first missing-value marker or text outlier in `labels`, if any."""
    count_by_label = collections.Counter(labels)
    non_missing_labels = {
        label for label in count_by_label if not is_missing_value(label)
    }
    numeric_labels = {
        label for label in count_by_label if isinstance(get_label_key(label), Decimal)
    }
    text_labels = non_missing_labels - numeric_labels
    numeric_row_count = sum(count_by_label[label] for label in numeric_labels)
    text_row_count = sum(count_by_label[label] for label in text_labels)
    is_numeric_column = numeric_row_count > 0 and all(
        _NUMERIC_MISSING_MARKER_REGEX.fullmatch(label) for label in text_labels
    )
    # One text label among many numbers is an input error or a footer such as "Total".
    has_text_outlier = (
        numeric_row_count >= _MIN_NUMERIC_ROWS_FOR_TEXT_OUTLIER and text_row_count == 1
    )
    for label in count_by_label:
        if not label.strip():
            return label
        if is_missing_value(label):
            if non_missing_labels and not _matches_class_name_pattern(
                label, text_labels
            ):
                return label
        elif (is_numeric_column or has_text_outlier) and label in text_labels:
            return label
    return None


def find_classes(y: np.ndarray, origin: str) -> tuple[Label, ...]:
    """Returns the sorted classes of `y`, each in its shortest representation.

    Raises:
        ValueError: A label is missing, or two differ only in letter case.
    """
    if y.dtype.kind != "O":
        return tuple(np.unique(y).tolist())
    labels = y.tolist()
    invalid_label = find_invalid_label(labels)
    if invalid_label is not None:
        raise ValueError(
            f"{origin} has {invalid_label!r} in row {labels.index(invalid_label)}, "
            "which is not a valid label. Correct or drop such rows, or rename the "
            "class."
        )
    class_name_by_key: dict[Hashable, str] = {}
    sorted_labels = sorted(set(labels), key=lambda label: (len(label), label))
    for label in sorted_labels:
        class_name_by_key.setdefault(get_label_key(label), label)
    classes = tuple(sorted(class_name_by_key.values()))
    _validate_letter_case(classes, origin)
    return classes


def encode_labels(labels: Sequence[object], classes: Sequence[object]) -> np.ndarray:
    """Returns the index in `classes` of each label, or -1 where it is not a class."""
    index_by_key = {
        get_label_key(class_name): index for index, class_name in enumerate(classes)
    }
    # An exact match takes precedence, because a saved model may have both `1` and `+1`
    # as classes.
    index_by_text = {str(class_name): index for index, class_name in enumerate(classes)}
    index_by_label = {
        label: index_by_text.get(str(label), index_by_key.get(get_label_key(label), -1))
        for label in set(labels)
        if label is not None
    }
    return np.array([index_by_label.get(label, -1) for label in labels], "int32")


def reject_regression_target(y: np.ndarray, origin: str) -> None:
    """Raises `ValueError` if integer labels are distributed like a regression target.

    A regression target has many rare values, or densely covers a long range that does
    not start at 0 or 1.
    """
    distinct_values, value_counts = np.unique(y, return_counts=True)
    class_count = len(distinct_values)
    if class_count <= _MAX_UNCHECKED_CLASS_COUNT:
        return
    if value_counts.min() == value_counts.max():
        return
    min_value = int(distinct_values[0])
    max_value = int(distinct_values[-1])
    range_length = max_value - min_value + 1
    is_index_range = min_value in (0, 1) and range_length == class_count
    rare_value_fraction = np.mean(value_counts < _MIN_ROWS_PER_COMMON_VALUE)
    has_rare_values = bool(rare_value_fraction > _MAX_RARE_VALUE_FRACTION)
    if is_index_range:
        is_regression = class_count > _MAX_UNCHECKED_INDEX_COUNT and has_rare_values
    else:
        is_dense_range = (
            class_count > _MAX_UNCHECKED_DENSE_VALUE_COUNT
            and 2 * class_count > range_length
        )
        is_regression = has_rare_values or is_dense_range
    if is_regression:
        raise ValueError(
            f"{origin} has {class_count:,} distinct integers from {min_value} to "
            f"{max_value} in {len(y):,} rows, like a regression target. If they are "
            f"classes, write them as text, such as 'class_{min_value}'. "
            + UNSUPPORTED_DATA_HINT
        )


def _matches_class_name_pattern(marker: str, text_labels: Iterable[str]) -> bool:
    """Returns whether `marker` is a class, as `NA` is with `EU`, or `?` with `!`."""
    pattern = {"NA": "[A-Z]{2}", "?": r"\W"}.get(marker)
    if pattern is None:
        return False
    return any(re.fullmatch(pattern, label) for label in text_labels)


def _validate_letter_case(classes: Sequence[str], origin: str) -> None:
    """Raises `ValueError` if two classes differ only in letter case.

    Single letters, such as `A` and `a`, are allowed.
    """
    class_name_by_lowercase_text: dict[str, str] = {}
    for class_name in classes:
        text = str(get_label_key(class_name))
        existing_class_name = class_name_by_lowercase_text.get(text.lower())
        if existing_class_name is None:
            class_name_by_lowercase_text[text.lower()] = class_name
        elif len(text) > 1:
            raise ValueError(
                f"{origin} has the labels {existing_class_name!r:.40} and "
                f"{class_name!r:.40}, which differ only in letter case. Use one "
                "spelling, or distinct names."
            )
