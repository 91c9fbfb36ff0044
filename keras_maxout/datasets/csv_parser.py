"""Splitting delimited text into cells, with the line number of every record.

A record is one non-blank line, or several where a quoted cell contains line breaks.
This module drops nothing else, and does not identify the header or the label column.
"""

import collections
import contextlib
import csv
import functools
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TextIO

if TYPE_CHECKING:
    import pyarrow as pa

MAX_COLUMN_COUNT = 5000
# A chunk ends at whichever limit comes first, so memory does not grow with the file.
# Only long text cells reach the character limit. Otherwise chunks have equal row
# counts, so a model is compiled for one batch size.
MAX_CHUNK_ROW_COUNT = 2**13
MAX_CHUNK_CELL_COUNT = 2**20
MAX_CHUNK_CHARACTER_COUNT = 2**25
NUMBER_PATTERN = "[-+\N{MINUS SIGN}]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?"

_HEAD_RECORD_COUNT = 100
_DELIMITER_SAMPLE_CHARACTER_COUNT = 1000
_NUMBER_REGEX = re.compile(NUMBER_PATTERN)
# In order of precedence, which breaks ties in `_score_delimiter`.
_DELIMITERS = "\t;|,"


class Record(NamedTuple):
    """One of the first records of a file.

    Attributes:
        line_number: Its first line, counted from 1.
        text: Its unparsed text.
        cells: Its cells, without quotes and surrounding whitespace.
    """

    line_number: int
    text: str
    cells: list[str]


class Chunk(NamedTuple):
    """The line numbers of consecutive records, and their columns as Arrow strings."""

    line_numbers: list[int]
    columns_by_index: dict[int, pa.Array]


class CsvFile:
    """A UTF-8 text file of delimited cells, which may be gzipped.

    Attributes:
        path: The file.
        delimiter: The character between cells. A space stands for any run of
            whitespace.
        head_records: The first 100 records.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with contextlib.closing(self._iter_lines()) as lines:
            non_blank_lines = (line for _, line in lines if line.strip())
            self.delimiter = _detect_delimiter(
                list(itertools.islice(non_blank_lines, _HEAD_RECORD_COUNT))
            )
        self.head_records: list[Record] = []
        raw_head_records = itertools.islice(self._iter_records(), _HEAD_RECORD_COUNT)
        for line_number, text in raw_head_records:
            cells = self._split_record(line_number, text)
            if len(cells) > MAX_COLUMN_COUNT and any(cells[MAX_COLUMN_COUNT:]):
                raise self.make_error(
                    line_number,
                    f"has {len(cells):,} columns; the limit is {MAX_COLUMN_COUNT:,}. "
                    "Save a wider table as an .npz file.",
                )
            self.head_records.append(Record(line_number, text, cells))

    def make_error(self, line_number: int, message: str) -> ValueError:
        """Returns an error that prefixes `message` with the path and line number."""
        return ValueError(f"{self.path}, line {line_number}, {message}")

    def iter_chunks(
        self,
        first_line_number: int,
        column_count: int,
        column_indices: Sequence[int],
        header_text: str | None,
    ) -> Iterator[Chunk]:
        """Yields the requested columns of all records from `first_line_number` on.

        Raises:
            ValueError: A record is a comment, equals `header_text`, or does not have
                `column_count` cells. Empty cells beyond those are allowed.
        """
        line_numbers: list[int] = []
        record_texts: list[str] = []
        character_count = 0
        max_row_count = min(MAX_CHUNK_ROW_COUNT, MAX_CHUNK_CELL_COUNT // column_count)
        empty_cell_suffixes = (self.delimiter, '""')
        for line_number, text in self._iter_records():
            if line_number < first_line_number:
                continue
            if is_comment(text):
                raise self.make_error(
                    line_number, "is a comment among the rows. Delete it."
                )
            if text == header_text:
                raise self.make_error(line_number, "repeats the header. Delete it.")
            if text.endswith(empty_cell_suffixes):
                cells = self._split_record(line_number, text)
                if len(cells) > column_count and not any(cells[column_count:]):
                    text = self._join_cells(cells[:column_count])
            line_numbers.append(line_number)
            record_texts.append(text)
            character_count += len(text)
            is_row_limit_reached = len(record_texts) >= max_row_count
            if is_row_limit_reached or character_count >= MAX_CHUNK_CHARACTER_COUNT:
                yield self._parse_chunk(
                    line_numbers, record_texts, column_count, column_indices
                )
                line_numbers = []
                record_texts = []
                character_count = 0
        if record_texts:
            yield self._parse_chunk(
                line_numbers, record_texts, column_count, column_indices
            )

    def _iter_lines(self) -> Generator[tuple[int, str]]:
        is_gzipped = self.path.suffix.lower() == ".gz"
        open_file: Callable[..., TextIO] = gzip.open if is_gzipped else open
        # A strict decoder would raise up to one buffer before the invalid line.
        decoding_options = {"encoding": "utf-8-sig", "errors": "surrogateescape"}
        line_number = 0
        try:
            with open_file(self.path, "rt", **decoding_options) as file:
                for line_number, line in enumerate(file, start=1):
                    if not line.isascii():
                        # `encode` raises on the surrogates that escape invalid bytes.
                        line.encode()
                    yield line_number, line
        except UnicodeEncodeError as error:
            raise self.make_error(
                line_number, "is not UTF-8. Save the file as 'CSV UTF-8'."
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{self.path} is truncated or corrupt: {error}") from error

    def _iter_records(self) -> Iterator[tuple[int, str]]:
        """Yields each record's line number, and its text in a form that Arrow reads.

        Arrow counts records and not lines, and reads an unclosed quote to the end of
        its input without an error. So the records are delimited here.
        """
        # `\x1a` is the end-of-file marker of DOS.
        blank_characters = f' \t\n\xa0"{self.delimiter}\x1a'
        quote_after_space = f'{self.delimiter} "'
        lines = self._iter_lines()
        for line_number, line in lines:
            if self.delimiter == " ":
                line = line.replace("\t", " ").lstrip()
            has_irregular_quotes = '"' in line and (
                line.count('"') % 2 == 1 or quote_after_space in line or line[0] == " "
            )
            if has_irregular_quotes and not is_comment(line):
                following_lines = (text for _, text in lines)
                text = self._join_cells(
                    self._split_record(line_number, line, following_lines)
                )
            elif self.delimiter == " ":
                text = " ".join(line.split())
            else:
                text = line.rstrip(" \n")
            if text.strip(blank_characters):
                yield line_number, text

    def _split_record(
        self, line_number: int, text: str, following_lines: Iterable[str] = ()
    ) -> list[str]:
        """Returns the cells of a record. An open quote consumes `following_lines`."""
        if '"' not in text:
            return [cell.strip() for cell in text.split(self.delimiter)]
        reader = csv.reader(
            itertools.chain([text.rstrip(" \n") + "\n"], following_lines),
            delimiter=self.delimiter,
            skipinitialspace=True,
            strict=True,
        )
        try:
            return [cell.strip() for cell in next(reader)]
        except csv.Error as error:
            raise self.make_error(
                line_number, f"has an unclosed or misplaced quote ({error})."
            ) from error

    def _join_cells(self, cells: list[str]) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, delimiter=self.delimiter).writerow(cells)
        return buffer.getvalue().removesuffix("\r\n")

    def _parse_chunk(
        self,
        line_numbers: list[int],
        record_texts: list[str],
        column_count: int,
        column_indices: Sequence[int],
    ) -> Chunk:
        import pyarrow as pa
        import pyarrow.csv

        # The leading newline stops Arrow from removing a byte-order mark in the first
        # cell, which it does only at the start of its input.
        chunk_bytes = "\n".join(["", *record_texts, ""]).encode()
        included_column_names = [str(index) for index in column_indices]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(chunk_bytes),
                pyarrow.csv.ReadOptions(
                    column_names=[str(index) for index in range(column_count)],
                    block_size=len(chunk_bytes) + 1,
                    use_threads=False,
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    include_columns=included_column_names,
                    column_types=dict.fromkeys(included_column_names, pa.string()),
                    check_utf8=False,
                ),
            )
        except pa.ArrowInvalid as error:
            raise self._make_invalid_record_error(
                line_numbers, record_texts, column_count
            ) from error
        if table.num_rows != len(record_texts):
            raise self._make_invalid_record_error(
                line_numbers, record_texts, column_count
            )
        columns = (column.chunk(0) for column in table.columns)
        return Chunk(line_numbers, dict(zip(column_indices, columns, strict=True)))

    def _make_invalid_record_error(
        self, line_numbers: list[int], record_texts: list[str], column_count: int
    ) -> ValueError:
        for line_number, text in zip(line_numbers, record_texts, strict=True):
            cell_count = len(self._split_record(line_number, text))
            if cell_count != column_count:
                cell_noun = "cell" if cell_count == 1 else "cells"
                return self.make_error(
                    line_number,
                    f"has {cell_count} {cell_noun}, but the table has {column_count} "
                    f"columns: {text[:60]!r}",
                )
        return self.make_error(
            line_numbers[0], "or a later line, has misplaced quotes."
        )


def is_comment(text: str) -> bool:
    """Returns whether a record starts with `# `; `#1` or `#N/A` can be a cell."""
    return text.startswith("# ")


def is_number(cell: str) -> bool:
    """Returns whether `cell` is a number, with a decimal point or comma."""
    return bool(_NUMBER_REGEX.fullmatch(cell))


def _detect_delimiter(lines: Sequence[str]) -> str:
    """Returns the delimiter that yields the most numeric cells in the most lines.

    Counting characters, as `csv.Sniffer` does, would select a decimal comma.
    """
    vote_counts: collections.Counter[str] = collections.Counter()
    for line in lines:
        line_prefix = line[:_DELIMITER_SAMPLE_CHARACTER_COUNT].strip(" \n")
        delimiter = max(
            _DELIMITERS, key=functools.partial(_score_delimiter, line_prefix)
        )
        numeric_cell_count, has_several_cells = _score_delimiter(line_prefix, delimiter)
        # Text can contain spaces and numbers, so a space is only a fallback.
        if not numeric_cell_count and not has_several_cells:
            numeric_cell_count, _ = _score_delimiter(line_prefix, " ")
            if numeric_cell_count:
                delimiter = " "
        # Adding 0 still inserts the key, which is selected if no line has a number.
        vote_counts[delimiter] += 1 if numeric_cell_count else 0
    if not vote_counts:
        return ","
    [(delimiter, _)] = vote_counts.most_common(1)
    return delimiter


def _score_delimiter(line: str, delimiter: str) -> tuple[int, bool]:
    """Returns how many cells are numbers, and whether there are several cells."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return sum(is_number(cell.strip()) for cell in cells), len(cells) > 1
