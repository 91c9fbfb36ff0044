"""Random tables in random dialects load completely, or the error names the line."""

import dataclasses
import random

import numpy as np
import pytest

import keras_maxout as km
from keras_maxout.datasets import csv_parser

LABEL_SETS = [
    ["0", "1", "2"],
    ["-1", "1"],
    ["cat", "dog"],
    ["y", "n"],
    ["oak, red", 'the "elm"', "é;猫"],
    ["#1", "#2"],
]
TITLES = ["Measurements", "Export of May", "# from the lab", "Données"]


@dataclasses.dataclass
class Dialect:
    delimiter: str
    decimal_separator: str
    line_ending_choices: list[str]
    quotes_all_cells: bool
    byte_order_mark: str
    delimiter_padding: str
    line_suffix: str

    def format_line(self, cells):
        cell_texts = []
        for cell in cells:
            if self.quotes_all_cells or self.delimiter in cell or '"' in cell:
                cell = '"' + cell.replace('"', '""') + '"'
            cell_texts.append(cell)
        separator = self.delimiter + self.delimiter_padding
        return separator.join(cell_texts) + self.line_suffix


def make_random_dialect(random_generator):
    delimiter = random_generator.choice(",;\t| ")
    return Dialect(
        delimiter,
        decimal_separator=random_generator.choice(".," if delimiter in ",;\t" else "."),
        line_ending_choices=random_generator.choice(
            [["\n"], ["\r\n"], ["\r"], ["\n", "\r\n"]]
        ),
        quotes_all_cells=random_generator.random() < 0.2,
        byte_order_mark=random_generator.choice(["", "\ufeff"]),
        delimiter_padding=random_generator.choice(["", "", " "]),
        line_suffix=random_generator.choice(["", "", delimiter]),
    )


class RandomTable:
    """Random `features` and `labels`, and their `rows` of cells in `dialect`."""

    def __init__(self, seed):
        random_generator = random.Random(seed)
        self.random_generator = random_generator
        self.dialect = make_random_dialect(random_generator)
        row_count = random_generator.choice([12, 40, 130])
        feature_count = random_generator.randint(2, 5)
        classes = random_generator.choice(LABEL_SETS)
        self.labels = [
            classes[row_index % len(classes)] for row_index in range(row_count)
        ]
        self.features = [
            [random_generator.randint(-400, 400) / 4 for _ in range(feature_count)]
            for _ in range(row_count)
        ]
        self.label_index = random_generator.randint(0, feature_count)
        self.has_header = random_generator.random() < 0.7
        self.has_identifier = random_generator.random() < 0.3
        self.titles = random_generator.sample(
            TITLES, random_generator.choice([0, 0, 1, 2])
        )
        if self.dialect.delimiter == " ":
            # A title of several words is indistinguishable from a header.
            self.titles = [title for title in self.titles if " " not in title]

        self.column_names = [f"f{index}" for index in range(feature_count)]
        self.column_names.insert(self.label_index, "kind")
        self.rows = []
        for feature_values, label in zip(self.features, self.labels, strict=True):
            cells = [
                str(value).replace(".", self.dialect.decimal_separator)
                for value in feature_values
            ]
            cells.insert(self.label_index, label)
            self.rows.append(cells)
        if self.has_identifier:
            self.label_index += 1
            self.column_names.insert(0, "case")
            for row_index, cells in enumerate(self.rows):
                cells.insert(0, str(100 + 3 * row_index))
        if not self.has_header:
            self.column_names = [str(index) for index in range(len(self.column_names))]

    def write_file(self, path, row_texts=None):
        """Writes the file, and returns the line number of each row."""
        lines = list(self.titles)
        line_numbers = []
        if self.has_header:
            lines.append(self.dialect.format_line(self.column_names))
        if row_texts is None:
            row_texts = [self.dialect.format_line(cells) for cells in self.rows]
        for row_text in row_texts:
            if self.random_generator.random() < 0.05:
                lines.append(
                    self.random_generator.choice([" ", self.dialect.delimiter * 2])
                )
            lines.append(row_text)
            line_numbers.append(len(lines))
        file_text = self.dialect.byte_order_mark
        for line in lines:
            file_text += line + self.random_generator.choice(
                self.dialect.line_ending_choices
            )
        path.write_bytes(file_text.encode(errors="surrogateescape"))
        return line_numbers

    def load_file(self, path):
        return km.load_data(path, label=self.column_names[self.label_index])


@pytest.fixture
def csv_path(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_parser, "MAX_CHUNK_ROW_COUNT", 17)
    return tmp_path / "table.csv"


@pytest.mark.slow
def test_valid_table_accounts_for_every_line_and_column(csv_path):
    for seed in range(300):
        table = RandomTable(seed)
        table.write_file(csv_path)
        dataset = table.load_file(csv_path)
        x = np.vstack([dataset.x_train, dataset.x_test]).tolist()
        labels = [
            str(dataset.classes[class_index])
            for class_index in (*dataset.y_train, *dataset.y_test)
        ]
        expected_examples = zip(table.features, table.labels, strict=True)
        assert sorted(zip(x, labels, strict=True)) == sorted(expected_examples), seed
        assert all(repr(title) in dataset.name for title in table.titles), seed
        excluded_column_names = [
            name for name in table.column_names if f"{name!r} left out" in dataset.name
        ]
        reported_column_names = [
            *dataset.columns,
            dataset.label,
            *excluded_column_names,
        ]
        assert sorted(reported_column_names) == sorted(table.column_names), seed


def corrupt_row(table, cells, corruption):
    """Returns the text of a row with one corruption."""
    cells = list(cells)
    feature_index = -2 if table.label_index == len(cells) - 1 else -1
    if corruption == "extra cell":
        cells.append("7")
    elif corruption == "missing cell":
        del cells[feature_index]
    elif corruption == "missing label":
        cells[table.label_index] = "NaN"
    elif corruption == "unclosed quote":
        return table.dialect.format_line(cells[:-1]) + table.dialect.delimiter + '"7'
    elif corruption == "comment":
        return "# " + table.dialect.format_line(cells)
    else:
        cells[feature_index] = corruption
    return table.dialect.format_line(cells)


@pytest.mark.parametrize(
    "corruption",
    [
        "extra cell",
        "missing cell",
        "missing label",
        "unclosed quote",
        "comment",
        # Each of these replaces the text of a feature cell.
        "",
        "?",
        "inf",
        "1e99",
        "12kg",
        "\udce9",
    ],
    ids=ascii,
)
def test_corrupt_row_is_rejected_with_its_line_number(csv_path, corruption):
    for seed in range(100):
        table = RandomTable(seed)
        row_index = table.random_generator.choice([0, 1, -1, len(table.rows) // 2])
        if corruption == "comment" and row_index == 0 and not table.has_header:
            # Above the table, a comment is a title or the header.
            row_index = 1
        row_texts = [table.dialect.format_line(cells) for cells in table.rows]
        row_texts[row_index] = corrupt_row(table, table.rows[row_index], corruption)
        line_number = table.write_file(csv_path, row_texts)[row_index]
        with pytest.raises(ValueError, match=f"line {line_number},"):
            table.load_file(csv_path)
            pytest.fail(f"seed {seed} loaded")
