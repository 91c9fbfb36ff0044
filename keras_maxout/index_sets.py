"""`IndexSets`: the validated, immutable assignment of pieces to units."""

import functools
import hashlib
import inspect
import itertools
import math
import random
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from keras_maxout.utils.errors import format_received
from keras_maxout.utils.validation import is_integer_type, validate_int

MAX_WIDTH = 2**24
MAX_INDEX_COUNT = 2**26

# A group of sets in a `GatherPlan` is padded to at most this multiple of its size.
_MAX_PADDING_RATIO = 1.5
# `repr` summarizes irregular sets that have more indices than this in total.
_MAX_REPR_INDEX_COUNT = 40
# `math.comb(width, 30)` exceeds `MAX_INDEX_COUNT` for any `width` of 60 or more.
_MAX_COUNTED_SUBSET_SIZE = 30
# Iterables that are not an ordered sequence of sets or of labels.
_NON_SEQUENCE_TYPES = str | bytes | Mapping | set | frozenset


class GatherPlan(NamedTuple):
    """Irregular sets, grouped by size into a few rectangular tables.

    Attributes:
        index_tables: For each group, the indices as an array `(units, pieces)`. A
            shorter set repeats its last index, whose copies never win the tie.
        row_index_by_unit: The row of each unit in the concatenated tables.
    """

    index_tables: tuple[np.ndarray, ...]
    row_index_by_unit: np.ndarray


class IndexSets:
    """An immutable sequence of index sets, one for each unit of a maxout layer.

    Unit `i` is the max of the pieces in set `i`. Sets can overlap and differ in size.
    Order and duplicates within a set are ignored, so two objects are equal if their
    units pool the same pieces, however they were constructed.

    Args:
        index_sets: Distinct, non-empty collections of indices from 0 to `2**24 - 1`:
            lists, tuples, ranges, sets or NumPy integer arrays. They can contain up to
            `2**26` indices in total.

    Raises:
        TypeError: A set is not a collection of integers.
        ValueError: A set is empty, equal to another, or outside the limits.

    Examples:
        >>> sets = IndexSets([[2, 0, 1], {2, 3}, range(4, 5)])
        >>> list(sets), sets.width
        ([(0, 1, 2), (2, 3), (4,)], 5)
    """

    def __init__(self, index_sets: Iterable[Collection[int]]) -> None:
        if isinstance(index_sets, IndexSets):
            self._set_arrays(index_sets.sizes, index_sets.indices)
            return
        sorted_sets = _parse_index_sets(index_sets)
        self._set_arrays(
            np.fromiter(map(len, sorted_sets), np.int32),
            np.fromiter(itertools.chain.from_iterable(sorted_sets), np.int32),
        )

    @classmethod
    def strided(cls, units: int, pieces: int) -> Self:
        """Returns the sets `{i, i + units, i + 2 * units, ...}`."""
        units = validate_int("units", units)
        pieces = validate_int("pieces", pieces)
        return cls._from_strides(units, pieces, unit_stride=1, piece_stride=units)

    @classmethod
    def contiguous(cls, units: int, pieces: int) -> Self:
        """Returns the sets `{i * pieces, ..., i * pieces + pieces - 1}`."""
        return cls.sliding(units, pieces, stride=pieces)

    @classmethod
    def sliding(cls, units: int, pieces: int, stride: int) -> Self:
        """Returns the sets `{i * stride, ..., i * stride + pieces - 1}`."""
        units = validate_int("units", units)
        pieces = validate_int("pieces", pieces)
        stride = validate_int("stride", stride)
        # With one unit, the width does not bound `stride`, which could overflow int32.
        unit_stride = stride if units > 1 else 1
        return cls._from_strides(units, pieces, unit_stride, piece_stride=1)

    @classmethod
    def random(cls, units: int, pieces: int, width: int, seed: int = 0) -> Self:
        """Returns `units` distinct random sets of `pieces` out of `width` columns.

        The last column is always in some set, so the result has exactly this `width`.
        Any other column can be unused.
        """
        units = validate_int("units", units)
        pieces = validate_int("pieces", pieces)
        width = validate_int("width", width)
        _validate_size_limits(
            width, units * pieces, units=units, pieces=pieces, width=width
        )
        if not _has_enough_subsets(units, pieces, width):
            raise ValueError(
                f"There are fewer than {units} distinct sets of {pieces} out of "
                f"{width} columns; increase `width`. "
                + format_received(units=units, pieces=pieces, width=width)
            )
        random_generator = random.Random(validate_int("seed", seed, minimum=0))
        # Unlike a set, a dict keeps the order of insertion.
        unique_sets: dict[tuple[int, ...], None] = {}
        while len(unique_sets) < units:
            unique_sets[
                tuple(sorted(random_generator.sample(range(width), pieces)))
            ] = None
        index_table = np.array(list(unique_sets))
        # Replacing the largest index keeps the rows sorted and distinct.
        largest_index_mask = index_table == index_table.max()
        index_table[largest_index_mask] = width - 1
        return cls._from_index_table(index_table)

    @classmethod
    def from_groups(cls, groups: Collection[Hashable]) -> Self:
        """Returns one set for each group of columns.

        Args:
            groups: The group label of each column. The units follow the sorted labels,
                as in `numpy.unique`.

        Examples:
            >>> list(IndexSets.from_groups(["b", "a", "b"]))
            [(1,), (0, 2)]
        """
        requirement_message = (
            "`groups` must list a label for each column, all of one type"
        )
        received_message = format_received(groups=groups)
        if isinstance(groups, _NON_SEQUENCE_TYPES) or getattr(groups, "ndim", 1) != 1:
            raise TypeError(f"{requirement_message}. {received_message}")
        column_indices_by_label: dict[Any, list[int]] = {}
        try:
            _validate_size_limits(len(groups), len(groups), groups=groups)
            for column_index, label in enumerate(groups):
                is_nan = label != label
                if label is None or is_nan:
                    raise ValueError(
                        f"groups[{column_index}] is missing. {received_message}"
                    )
                column_indices_by_label.setdefault(label, []).append(column_index)
            labels = sorted(column_indices_by_label)
        except TypeError as error:
            raise TypeError(
                f"{requirement_message} ({error}). {received_message}"
            ) from error
        if not labels:
            raise ValueError(
                "`groups` is empty; a layer needs at least one unit. "
                + received_message
            )
        return cls(column_indices_by_label[label] for label in labels)

    @classmethod
    def from_mask(cls, matrix: ArrayLike) -> Self:
        """Returns the sets `{j for which matrix[i, j]}`.

        Args:
            matrix: Booleans, or 0 and 1, with a row for each unit; dense or SciPy
                sparse. Trailing unused columns do not count towards `width`.

        Examples:
            >>> list(IndexSets.from_mask([[1, 1, 0], [0, 1, 1]]))
            [(0, 1), (1, 2)]
        """
        if not _is_mask(matrix):
            raise ValueError(
                "`matrix` must have a row for each unit and a column for each piece, "
                "and contain only booleans or 0 and 1. "
                + format_received(matrix=matrix)
            )
        mask = matrix.tocsr() if hasattr(matrix, "tocsr") else np.asarray(matrix)
        row_indices, column_indices = mask.nonzero()
        set_sizes = np.bincount(row_indices, minlength=mask.shape[0])
        set_bounds = itertools.pairwise([0, *set_sizes.cumsum()])
        return cls([column_indices[start:end] for start, end in set_bounds])

    @property
    def sizes(self) -> np.ndarray:
        """The number of pieces in each set."""
        return self._sizes

    @property
    def indices(self) -> np.ndarray:
        """The sorted indices of every set, concatenated."""
        return self._indices

    @property
    def starts(self) -> np.ndarray:
        """The offset of each set in `indices`."""
        return self._starts

    @property
    def width(self) -> int:
        """The largest index plus one."""
        return self._width

    @property
    def layout(self) -> str:
        """One of `"strided"`, `"contiguous"`, `"sliding"` and `"irregular"`."""
        return self._regular_layout_config.get("layout", "irregular")

    @functools.cached_property
    def fingerprint(self) -> bytes:
        """A hash of the sets that is the same on every platform."""
        arrays = [np.array([len(self)]), self.sizes, self.indices]
        hash_input = np.concatenate(arrays, dtype="<i4").tobytes()
        return hashlib.sha256(hash_input).digest()

    @functools.cached_property
    def gather_plan(self) -> GatherPlan:
        """The sets grouped by size, so that one large set does not pad all others."""
        unit_index_groups = []
        index_tables = []
        remaining_unit_indices = np.argsort(-self.sizes, kind="stable")
        while len(remaining_unit_indices):
            # Take the longest prefix whose padded size is within `_MAX_PADDING_RATIO`.
            remaining_set_sizes = self.sizes[remaining_unit_indices]
            padded_index_counts = remaining_set_sizes[0] * np.arange(
                1, len(remaining_set_sizes) + 1
            )
            max_index_counts = _MAX_PADDING_RATIO * np.cumsum(remaining_set_sizes)
            group_size = np.count_nonzero(padded_index_counts <= max_index_counts)
            group_unit_indices = np.sort(remaining_unit_indices[:group_size])
            remaining_unit_indices = remaining_unit_indices[group_size:]

            piece_offsets = np.minimum(
                np.arange(remaining_set_sizes[0]),
                self.sizes[group_unit_indices, None] - 1,
            )
            unit_index_groups.append(group_unit_indices)
            index_tables.append(
                self.indices[self.starts[group_unit_indices, None] + piece_offsets]
            )
        row_index_by_unit = np.argsort(np.concatenate(unit_index_groups)).astype(
            np.int32
        )
        return GatherPlan(tuple(index_tables), row_index_by_unit)

    def get_config(self) -> dict[str, Any]:
        """Returns a JSON-serializable config, of constant size for a regular layout."""
        if self._regular_layout_config:
            return dict(self._regular_layout_config)
        return {"layout": "irregular", "index_sets": self._to_lists()}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Creates and validates the sets that `get_config` describes."""
        constructors_by_layout: dict[str, Callable[..., Self]] = {
            "strided": cls.strided,
            "contiguous": cls.contiguous,
            "sliding": cls.sliding,
            "irregular": cls,
        }
        layouts = list(constructors_by_layout)
        if not isinstance(config, Mapping) or config.get("layout") not in layouts:
            raise ValueError(
                f"The `config` of index sets must have a `layout` out of {layouts}. "
                + format_received(config=config)
            )
        constructor_kwargs = dict(config)
        constructor = constructors_by_layout[constructor_kwargs.pop("layout")]
        expected_keys = list(inspect.signature(constructor).parameters)
        if set(constructor_kwargs) != set(expected_keys):
            raise ValueError(
                "The `config` of index sets with this `layout` must have exactly the "
                f"keys {expected_keys}. {format_received(config=config)}"
            )
        return constructor(**constructor_kwargs)

    def __len__(self) -> int:
        return self._unit_count

    def __getitem__(self, unit_index: int) -> tuple[int, ...]:
        start = self._starts[unit_index]
        return tuple(self.indices[start : start + self.sizes[unit_index]].tolist())

    def __iter__(self) -> Iterator[tuple[int, ...]]:
        return (self[unit_index] for unit_index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexSets) and self.fingerprint == other.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_config, (self.get_config(),)

    def __repr__(self) -> str:
        if self._regular_layout_config:
            config = self._regular_layout_config
            formatted_arguments = f"{config['units']}, {config['pieces']}"
            if self.layout == "sliding":
                formatted_arguments += f", {config['stride']}"
            return f"IndexSets.{self.layout}({formatted_arguments})"
        if len(self.indices) <= _MAX_REPR_INDEX_COUNT:
            return f"IndexSets({self._to_lists()})"
        return f"<IndexSets: {len(self)} irregular sets over {self.width} columns>"

    @classmethod
    def _from_strides(
        cls, units: int, pieces: int, unit_stride: int, piece_stride: int
    ) -> Self:
        width = (units - 1) * unit_stride + (pieces - 1) * piece_stride + 1
        _validate_size_limits(width, units * pieces, units=units, pieces=pieces)
        first_indices = np.arange(units, dtype=np.int32)[:, None] * unit_stride
        piece_offsets = np.arange(pieces, dtype=np.int32) * piece_stride
        return cls._from_index_table(first_indices + piece_offsets)

    @classmethod
    def _from_index_table(cls, index_table: np.ndarray) -> Self:
        """Returns one set for each row of `index_table`, without validating the rows.

        Each row must be sorted, and the rows must be distinct.
        """
        index_sets = cls.__new__(cls)
        index_sets._set_arrays(
            np.full(len(index_table), index_table.shape[1]), index_table.ravel()
        )
        return index_sets

    def _set_arrays(self, set_sizes: np.ndarray, indices: np.ndarray) -> None:
        self._sizes = set_sizes.astype(np.int32, copy=False)
        self._indices = indices.astype(np.int32, copy=False)
        self._starts = np.cumsum(set_sizes) - set_sizes
        for array in (self._sizes, self._indices, self._starts):
            array.flags.writeable = False
        # A plain integer keeps the arrays out of the graph of `torch.compile`.
        self._unit_count = len(set_sizes)
        self._width = int(indices.max()) + 1
        self._regular_layout_config = _detect_regular_layout(self._sizes, self._indices)

    def _to_lists(self) -> list[list[int]]:
        return [list(index_set) for index_set in self]


def _detect_regular_layout(
    set_sizes: np.ndarray, indices: np.ndarray
) -> dict[str, Any]:
    """Returns the config of the sets if their layout is regular, or else `{}`."""
    unit_count = len(set_sizes)
    piece_count = int(set_sizes[0])
    if (set_sizes != piece_count).any() or indices[0] != 0:
        return {}
    index_table = indices.reshape(unit_count, piece_count)
    unit_stride = int(index_table[1, 0]) if unit_count > 1 else 1
    if (np.diff(index_table, axis=0) != unit_stride).any():
        return {}
    piece_strides = np.diff(index_table[0])
    if unit_stride == 1 and (piece_strides == unit_count).all():
        return {"layout": "strided", "units": unit_count, "pieces": piece_count}
    if (piece_strides != 1).any():
        return {}
    if unit_stride == piece_count:
        return {"layout": "contiguous", "units": unit_count, "pieces": piece_count}
    return {
        "layout": "sliding",
        "units": unit_count,
        "pieces": piece_count,
        "stride": unit_stride,
    }


def _validate_size_limits(
    width: int, index_count: int, /, **received_arguments: object
) -> None:
    if width > MAX_WIDTH:
        raise ValueError(
            f"The sets would have a width of {width}, above the limit of 2**24. "
            + format_received(**received_arguments)
        )
    if index_count > MAX_INDEX_COUNT:
        raise ValueError(
            f"The sets would contain at least {index_count} indices, above the limit "
            f"of 2**26. {format_received(**received_arguments)}"
        )


def _has_enough_subsets(unit_count: int, piece_count: int, width: int) -> bool:
    """Returns whether `math.comb(width, piece_count) >= unit_count`."""
    if piece_count > width:
        return False
    # `math.comb` is equal for both subset sizes, and slow for the larger one.
    subset_size = min(piece_count, width - piece_count)
    return math.comb(width, min(subset_size, _MAX_COUNTED_SUBSET_SIZE)) >= unit_count


def _is_mask(matrix: Any) -> bool:
    """Returns whether `matrix` is a dense or sparse 2-D array of only 0 and 1."""
    if isinstance(matrix, list | tuple) and any(type(row) is range for row in matrix):
        return False  # A range can be too long to convert to an array.
    if hasattr(matrix, "tocsr"):
        # This conversion sums the duplicate entries of a sparse matrix.
        matrix = matrix.tocoo(copy=True).tocsr()
        values = matrix.data
    else:
        try:
            matrix = np.asarray(matrix)
        except ValueError:  # The rows differ in length.
            return False
        values = matrix
    return matrix.ndim == 2 and bool(((values == 0) | (values == 1)).all())


def _is_index_collection(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1
    return isinstance(value, list | tuple | range | set | frozenset)


def _parse_index_sets(index_sets: Any) -> list[tuple[int, ...]]:
    """Validates `index_sets`, and returns each set sorted and without duplicates."""

    def format_error(error_message: str) -> str:
        if _is_mask(index_sets) and np.shape(index_sets)[1] > 1:
            hint = "For a binary mask of the pieces, use `IndexSets.from_mask`"
            error_message = f"{error_message}. {hint}"
        return f"{error_message}. {format_received(index_sets=index_sets)}"

    is_non_sequence = isinstance(index_sets, _NON_SEQUENCE_TYPES)
    is_sparse_matrix = hasattr(index_sets, "tocsr")
    if not isinstance(index_sets, Iterable) or is_non_sequence or is_sparse_matrix:
        raise TypeError(format_error("`index_sets` must be a list of sets of indices"))

    unit_index_by_set: dict[tuple[int, ...], int] = {}
    index_count = 0
    has_duplicate_indices = False
    for unit_index, indices in enumerate(index_sets):
        set_name = f"index_sets[{unit_index}]"
        if not _is_index_collection(indices):
            raise TypeError(format_error(f"{set_name} must be a collection of indices"))
        if isinstance(indices, range):
            # `len` overflows on a very long range. Its length is a bound on the width.
            set_size = len(indices[: MAX_INDEX_COUNT + 1])
            min_width = set_size
        else:
            set_size = len(indices)
            min_width = 0
        index_count += set_size
        _validate_size_limits(min_width, index_count, **{set_name: indices})
        if set_size == 0:
            raise ValueError(
                format_error(
                    f"{set_name} is empty; every unit needs at least one piece"
                )
            )

        if isinstance(indices, np.ndarray):
            indices = indices.tolist()
        # Testing each distinct type is much faster than testing each index.
        index_types = set(map(type, indices))
        if not all(map(is_integer_type, index_types)):
            invalid_index = next(i for i in indices if not is_integer_type(type(i)))
            raise TypeError(
                format_error(f"{set_name} contains the non-integer {invalid_index!r}")
            )
        sorted_set = tuple(sorted(set(indices)))
        if len(sorted_set) < set_size:
            has_duplicate_indices = True
        if sorted_set[0] < 0:
            raise ValueError(
                format_error(f"{set_name} contains the negative index {sorted_set[0]}")
            )
        _validate_size_limits(
            int(sorted_set[-1]) + 1, index_count, **{set_name: indices}
        )
        if sorted_set in unit_index_by_set:
            duplicate_set_name = f"index_sets[{unit_index_by_set[sorted_set]}]"
            raise ValueError(
                format_error(
                    f"{set_name} equals {duplicate_set_name}; sets must differ"
                )
            )
        unit_index_by_set[sorted_set] = unit_index

    if not unit_index_by_set:
        raise ValueError(
            format_error("`index_sets` is empty; a layer needs at least one unit")
        )
    sorted_sets = list(unit_index_by_set)
    has_only_binary_indices = all(sorted_set[-1] <= 1 for sorted_set in sorted_sets)
    if has_duplicate_indices and has_only_binary_indices and _is_mask(index_sets):
        raise ValueError(
            format_error("`index_sets` has only 0 and 1, with duplicates in its rows")
        )
    return sorted_sets
