import gzip
import tracemalloc

import numpy as np
import pytest

import keras_maxout as km
from keras_maxout.datasets import validation

HEADER = "a,Label,bé"
ROWS = [f"{i / 2},{i % 3},{i * i}" for i in range(30)]
TABLE_TEXT = "\n".join([HEADER, *ROWS, ""])


@pytest.fixture
def load_csv(tmp_path):
    """A function that writes `text` to a file and loads it."""

    def write_and_load_csv(text, file_name="table.csv", **options):
        path = tmp_path / file_name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return km.load_data(path, **options)

    return write_and_load_csv


def join_lines(*lines):
    return "\n".join(lines)


def assert_expected_table(dataset):
    x = np.vstack([dataset.x_train, dataset.x_test])
    y = [*dataset.y_train, *dataset.y_test]
    assert sorted(np.c_[x, y].tolist()) == [[i / 2, i * i, i % 3] for i in range(30)]
    assert (dataset.classes, len(dataset.x_test)) == ((0, 1, 2), 6)


TEXT_BY_DIALECT = {
    "plain": TABLE_TEXT,
    "semicolons": TABLE_TEXT.replace(",", ";"),
    "tabs": TABLE_TEXT.replace(",", "\t"),
    "spaces": TABLE_TEXT.replace(",", ", "),
    "Windows": "\ufeff" + TABLE_TEXT.replace("\n", "\r\n"),
    "title": f"Measurements, May\n\n{TABLE_TEXT}",
    "padded title": f"Measurements,,\nMay,,\n,,\n{TABLE_TEXT}",
    "empty rows": join_lines("", HEADER, "", *ROWS[:5], ",,", "", *ROWS[5:], ",,"),
    "empty columns": TABLE_TEXT.replace("\n", ",,\n"),
    "quotes": join_lines(
        *('"' + row.replace(",", '","') + '"' for row in TABLE_TEXT.split())
    ),
    "frame index": join_lines(
        f",{HEADER}", *(f"{7 * i},{row}" for i, row in enumerate(ROWS))
    ),
    "ids": join_lines(
        f"Id,{HEADER}", *(f"{7 * i},{row}" for i, row in enumerate(ROWS))
    ),
    "row numbers": join_lines(
        f"{HEADER},nr", *(f"{row},{i}" for i, row in enumerate(ROWS, 1))
    ),
    "German Excel": (
        TABLE_TEXT.replace(",", ";").replace(".", ",").replace("\n", "\r\n")
    ),
    "tabs and decimal commas": TABLE_TEXT.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": join_lines(
        HEADER, *(f'"{i // 2},{i % 2 * 5}",{i % 3},{i * i}' for i in range(30))
    ),
    "pipes": TABLE_TEXT.replace(",", "|"),
    "space-aligned": TABLE_TEXT.replace(",", "   ").replace("\n", " \n  "),
    "delimiter hint": "sep=;\n" + TABLE_TEXT.replace(",", ";"),
    "trailing comma in the header": join_lines('"a","Label","bé",', *ROWS),
    "trailing comma in some rows": join_lines(
        HEADER, *ROWS[:16], *(f"{row}," for row in ROWS[16:])
    ),
    "quotes after spaces": TABLE_TEXT.replace(HEADER, '"a", "Label", "bé"'),
    "mixed line endings": TABLE_TEXT.replace("\n", "\r\n", 9).replace("49\n", "49\r"),
    "line of spaces": join_lines(HEADER, *ROWS[:5], "   ", "\t", *ROWS[5:]),
    "comments above": f"# From the lab, 2024\n# a, b, c\n{TABLE_TEXT}",
    "title with a number": f"Export of May 3, 2024\n{TABLE_TEXT}",
    "title with quotes": f'"Two\nlines"\n5" disks\n{TABLE_TEXT}',
    "savetxt": join_lines(
        "# a Label bé", *(f"{i / 2:.18e} {i % 3:.18e} {i * i:.18e}" for i in range(30))
    ),
    "savetxt with commas": f"# {TABLE_TEXT}",
    "R's write.table": join_lines(
        '"a" "Label" "bé"',
        *(f'"{i}" {row.replace(",", " ")}' for i, row in enumerate(ROWS)),
    ),
    "float labels": join_lines(
        HEADER, *(f"{i / 2},{i % 3}.0,{i * i}" for i in range(30))
    ),
}


@pytest.mark.parametrize("text", TEXT_BY_DIALECT.values(), ids=TEXT_BY_DIALECT)
def test_csv_dialects_load_identically(load_csv, text):
    dataset = load_csv(text)
    assert_expected_table(dataset)
    assert (dataset.columns, dataset.label) == (("a", "bé"), "Label")
    assert "held-out fifth" in dataset.name


@pytest.mark.parametrize(
    "file_name",
    [
        "Données [1].CSV",
        "a=1/t.tsv",
        "t.csv.gz",
        "it's.csv",
        "t.data",
        "t.dat",
        "t.txt",
    ],
)
def test_csv_loads_with_any_supported_file_name(load_csv, file_name):
    content = gzip.compress(TABLE_TEXT.encode()) if "gz" in file_name else TABLE_TEXT
    assert_expected_table(load_csv(content, file_name))


def test_label_argument_selects_column_by_name_or_index(load_csv):
    assert_expected_table(load_csv(TABLE_TEXT.replace("Label", "Kind"), label="kind"))
    assert_expected_table(load_csv(join_lines(*ROWS), label="1"))
    assert_expected_table(load_csv(TABLE_TEXT.replace("a,", "y,", 1), label="Label"))


@pytest.mark.parametrize(
    "classes", [("007", "7"), ("#N/A", "NA"), ("=1+1", "é"), (-1, 10), ("0.5", "1.5")]
)
def test_classes_preserve_original_label_values(load_csv, classes):
    dataset = load_csv(
        join_lines("class,0", *(f"{classes[i % 2]},{i / 2}" for i in range(20)))
    )
    assert (dataset.classes, len(dataset.x_train)) == (classes, 16)


def test_pandas_integer_header_and_booleans_are_parsed(load_csv):
    dataset = load_csv(
        join_lines("0,1,label", *(f"{i / 2},{i % 2 == 1},x{i % 2}" for i in range(20)))
    )
    assert dataset.x_train[:, 1].tolist() == dataset.y_train.tolist()
    dataset = load_csv(
        join_lines("0,1,label", *(f"{i / 2},{i % 2},x{i % 2}" for i in range(20)))
    )
    assert (dataset.columns, dataset.classes) == (("0", "1"), ("x0", "x1"))


@pytest.mark.parametrize(
    ("text", "error_pattern"),
    [
        (TABLE_TEXT.replace("Label", "kind"), "no unique label .* 'a', 'kind', 'bé'"),
        (
            TABLE_TEXT.replace("a,", "class,", 1),
            "no unique label .* 'class', 'Label', 'bé'",
        ),
        ("My data,,,\na,b,kind,\n1.5,2.5,x,\n", "line 2 has 'a', 'b', 'kind'"),
        (join_lines(*ROWS), "no header, so its columns are '0', '1', '2'"),
        (
            TABLE_TEXT.replace(",49\n", ",red\n"),
            "line 9, has 'red' in column 'bé'.*mixed_table",
        ),
        (
            TABLE_TEXT.replace(",49\n", ",\n"),
            "line 9, has an empty cell in column 'bé'",
        ),
        (TABLE_TEXT.replace(",49\n", ",NaN\n"), "line 9, has 'NaN' in column 'bé'"),
        (TABLE_TEXT.replace(",49\n", ",1e60\n"), "line 9, has '1e60' in column 'bé'"),
        (
            TABLE_TEXT.replace(",1,49\n", ",,49\n"),
            "line 9, has an empty cell in column 'Label'",
        ),
        ("n;m;label\n950;1,5;0\n1.200;2;1", "line 3, has '1.200' .* line 2 has '1,5'"),
        ("n\tlabel\n950\t0\n1,200\t1", "line 3, has '1,200' .* thousands separator"),
        ("n;label\n950;0\n1.200,5;1", "line 3, has '1.200,5' .* thousands separators"),
        (join_lines(HEADER, *ROWS[:3], "# 1,2,3", *ROWS), "line 5, is a comment"),
        (join_lines(HEADER, *ROWS[:3], "#1,2,3", *ROWS), "line 5, .* a comment"),
        (join_lines(HEADER, *ROWS, HEADER, *ROWS), "line 32, repeats the header"),
        (
            join_lines("label,a", *["0,1", "1,2"] * 9, "Total,27"),
            "line 20, has 'Total'",
        ),
        (join_lines("a,label", "1,x", '2,"y', *["3,z"] * 9), "line 3, has an unclosed"),
        (
            join_lines("a,label", '1,"x', '2,y"', *["3,z"] * 9),
            "line 2, .* several lines",
        ),
        (join_lines("a,label", *ROWS), "line 2, has 3 cells, but the header on line 1"),
        (
            join_lines("label,a", *["x,1", "y,2"] * 10, "Total,30"),
            "line 22, .* a footer",
        ),
        (
            join_lines("a,label", *["1,ash", "2,elm"] * 10, "3,el"),
            "line 22, .* truncated",
        ),
        (
            join_lines("0,1,label", *ROWS, "0,1,label", *ROWS),
            "line 32, repeats the header",
        ),
        ("Title,,\nv,v,label\n1,9,0", "several columns named 'v'"),
        ("a,label,label\n1,0,0", "several columns named 'label'"),
        (TABLE_TEXT.replace(",49\n", "\n"), "line 9, has 2 cells, but the table has 3"),
        (
            TABLE_TEXT.replace(HEADER, "a,Label,"),
            "line 2, has a value in column 2, .* no name",
        ),
        (TABLE_TEXT.encode("cp1252"), "line 1, is not UTF-8"),
        (TABLE_TEXT.encode("utf-16"), "not UTF-8"),
        (HEADER, "no examples"),
        ("", "no examples"),
        (join_lines("a,y", *(f"{i / 2},{i / 7}" for i in range(30))), "regression"),
        (join_lines("t,y", *(f"{17e8 + i},{i % 2}" for i in range(30))), "for float32"),
    ],
    ids=range(32),
)
def test_invalid_csv_raises_one_line_error(load_csv, text, error_pattern):
    with pytest.raises(ValueError, match=rf"table\.csv.*{error_pattern}.*$"):
        load_csv(text)


def test_last_row_of_long_file_is_validated_and_parsed(load_csv):
    rows = ROWS * 1000
    with pytest.raises(ValueError, match=r"table\.csv.*line 30002,"):
        load_csv(join_lines(HEADER, *rows, "1,2"))
    dataset = load_csv(join_lines("a,y", *["1,0", "2,1"] * 15_000, "0.25,1"))
    assert dataset.x_train.min() == 0.25


def test_directory_uses_test_file_only_if_labelled(tmp_path):
    (tmp_path / "digits_train.csv").write_text(TABLE_TEXT, "utf-8")
    (tmp_path / "sample_submission.csv").write_text("ImageId,Label\n1,0\n")
    for unlabelled_text in ("a,bé\n1,2\n", "a,Label,bé\n1,,2\n"):
        (tmp_path / "test.csv").write_text(unlabelled_text, "utf-8")
        assert_expected_table(km.load_data(tmp_path))
    (tmp_path / "test.csv").write_text("bé;a;Label\n5;6;2\n", "utf-8")
    dataset = km.load_data(tmp_path)
    assert (len(dataset.x_train), dataset.x_test.tolist(), *dataset.y_test) == (
        30,
        [[6, 5]],
        2,
    )
    (tmp_path / "train_2.csv").write_text(TABLE_TEXT, "utf-8")
    with pytest.raises(ValueError, match=r"several train files: .*train_2\.csv"):
        km.load_data(tmp_path)


def test_size_limit_applies_before_values_are_parsed(load_csv, monkeypatch):
    text = join_lines("a,b,c,y", *["x,x,x,0"] * 100)
    error_pattern_by_limit = {700: r"table\.csv requires", 1000: "as float32, requires"}
    for byte_limit, error_pattern in error_pattern_by_limit.items():
        monkeypatch.setattr(validation, "MAX_BYTES", byte_limit)
        with pytest.raises(ValueError, match=error_pattern):
            load_csv(text)


def test_quotes_are_parsed_when_only_last_rows_have_them(load_csv):
    rows = ["1,ash", "2,elm"] * 15_000 + ['3,"ash"', '4,"oak, red"'] * 5
    assert load_csv(join_lines("a,label", *rows)).classes == ("ash", "elm", "oak, red")


@pytest.mark.slow
@pytest.mark.parametrize(("row_count", "feature_count"), [(42_000, 784), (5000, 3072)])
def test_long_and_wide_files_load(load_csv, row_count, feature_count):
    header = ",".join(["label", *(f"pixel{i}" for i in range(feature_count))])
    rows = (f"{i % 10}{',0,0,0,255' * (feature_count // 4)}" for i in range(row_count))
    dataset = load_csv(join_lines(header, *rows))
    assert dataset.x_test.shape == (row_count // 5, feature_count)
    assert (dataset.x_test == [0, 0, 0, 255] * (feature_count // 4)).all()


def test_file_with_too_many_columns_is_rejected(load_csv):
    with pytest.raises(ValueError, match="5,001 columns; the limit is 5,000"):
        load_csv(join_lines(*["1" + ",2" * 5000] * 3))


def test_labels_are_unicode_normalized(load_csv):
    rows = ["1,\u00e9", "2,e\u0301", "3,z"] * 5
    assert load_csv(join_lines("a,label", *rows)).classes == ("z", "é")


def count_rows(dataset):
    return len(dataset.x_train) + len(dataset.x_test)


@pytest.mark.parametrize("row_count", [3, 20, 1000])
@pytest.mark.parametrize("row", ["1,2,0", "x,2,0"])
def test_wider_rows_below_table_are_rejected(load_csv, row, row_count):
    text = join_lines("label,a,b", *[row] * row_count, "label,a,b,c", *["1,2,3,0"] * 20)
    with pytest.raises(ValueError, match=r"line \d+, has [34] cells"):
        load_csv(text)


@pytest.mark.parametrize(
    ("rows", "line_number"),
    [
        ([*ROWS, "1,2,3,4"], 31),
        (["1,2", *ROWS], 1),
        (["x,2", *ROWS], 1),
        (["?,2,3", *ROWS], 1),
        (["x,2,3", *ROWS], 1),
        (["NA,NA,NA", *ROWS], 1),
        ([",2,3", *ROWS], 1),
    ],
)
def test_headerless_file_rejects_malformed_first_or_last_row(
    load_csv, rows, line_number
):
    with pytest.raises(ValueError, match=f"line {line_number},"):
        load_csv(join_lines(*rows), label="1")


@pytest.mark.parametrize("has_index_column", [False, True])
def test_header_of_column_indices_is_not_read_as_row(load_csv, has_index_column):
    rows = [f"{i},{row}" if has_index_column else row for i, row in enumerate(ROWS)]
    assert_expected_table(
        load_csv(
            join_lines(",0,1,2" if has_index_column else "0,1,2", *rows), label="1"
        )
    )


def test_numeric_header_requires_label_name(load_csv):
    text = join_lines("400,410,kind", *(f"{i / 2},1,{'ab'[i % 2]}" for i in range(20)))
    assert load_csv(text, label="kind").columns == ("400", "410")
    with pytest.raises(ValueError, match=r"line 1, may be a header"):
        load_csv(text, label="2")


@pytest.mark.parametrize("classes", [("y", "n"), ("target", "other")])
def test_first_row_with_label_matching_default_label_column_is_data(load_csv, classes):
    rows = (f"{i / 2},1,{classes[i % 2]}" for i in range(20))
    assert count_rows(load_csv(join_lines(*rows), label="2")) == 20


IDENTIFIER_COLUMN_CASES = {
    "with a gap": ("rownames", [i for i in range(1, 42) if i != 4]),
    "from 1001": ("patient_id", range(1001, 1041)),
    "descending": ("case", range(900, 500, -10)),
    "shuffled": ("PatientID", np.random.default_rng(0).permutation(40)),
    "text": ("sample id", [f"P{i}" for i in range(40)]),
}


@pytest.mark.parametrize(
    ("column_name", "identifiers"),
    IDENTIFIER_COLUMN_CASES.values(),
    ids=IDENTIFIER_COLUMN_CASES,
)
def test_identifier_in_first_column_is_excluded_and_reported(
    load_csv, column_name, identifiers
):
    rows = (f"{identifier},0.5,{i // 20}" for i, identifier in enumerate(identifiers))
    dataset = load_csv(join_lines(f"{column_name},a,class", *rows))
    assert dataset.columns == ("a",)
    assert f"'{column_name}' left out" in repr(dataset)


def test_identifier_after_index_or_label_is_excluded(load_csv):
    rows = (f"{i},{1001 + 2 * i},{i // 20},{90 - i},0.5" for i in range(40))
    assert load_csv(join_lines(",case,class,sample,a", *rows)).columns == ("a",)


@pytest.mark.parametrize("first_row", ["1,2,3", "400,410,0"])
def test_ambiguous_numeric_first_row_is_rejected(load_csv, first_row):
    rows = (f"{i / 2},0.5,{i % 2}" for i in range(20))
    with pytest.raises(ValueError, match="line 1, may be a header or a row"):
        load_csv(join_lines(first_row, *rows), label="2")


def test_identifier_in_later_column_is_detected_by_name(load_csv):
    rows = (f"{i % 7},{3 * i},{5 * i},{i % 4},{i / 2},{i // 20}" for i in range(40))
    dataset = load_csv(join_lines("age,weight,order no,store_id,lipid,class", *rows))
    assert dataset.columns == ("age", "weight", "store_id", "lipid")


@pytest.mark.parametrize(
    "missing_value_marker", ["NA", "NaN", "?", "NULL", "#N/A", "None", "-", "n.a."]
)
def test_missing_label_among_numbers_is_rejected(load_csv, missing_value_marker):
    text = TABLE_TEXT.replace(",1,49\n", f",{missing_value_marker},49\n")
    text = text.replace(",0,81", f",{missing_value_marker},81")
    error_pattern = r"line 9, has .* 'Label', which is not a valid label"
    with pytest.raises(ValueError, match=error_pattern):
        load_csv(text)


@pytest.mark.parametrize(
    ("label_literals", "expected_classes"),
    [
        (["+1", "1", "-0.0", "0.0"], (0, 1)),
        (["-1.000e+00", "-1", "1.000e+01", "10"], (-1, 10)),
        (["0.50", ".5", "1.5", "15e-1"], (".5", "1.5")),
        (["TRUE", "True", "false", "FALSE"], ("FALSE", "TRUE")),
        (["\N{MINUS SIGN}1", "-1", "2", "2\0"], (-1, 2)),
        (["an elm", "an  elm", "red oak", "red\xa0oak"], ("an elm", "red oak")),
        (["0", "False", "1", "True"], ("0", "1")),
        (["1", "1.0", "other", " other"], ("1", "other")),
    ],
)
def test_equivalent_label_literals_merge_into_one_class(
    load_csv, label_literals, expected_classes
):
    dataset = load_csv(
        join_lines("a,label", *(f"{i / 2},{label_literals[i % 4]}" for i in range(20)))
    )
    assert dataset.classes == expected_classes
    assert np.bincount([*dataset.y_train, *dataset.y_test]).tolist() == [10, 10]


def test_integer_regression_target_is_rejected(load_csv):
    prices = np.random.default_rng(0).normal(500, 60, 2000).astype(int)
    with pytest.raises(ValueError, match=r"distinct integers .* regression target"):
        load_csv(join_lines("a,target", *(f"0.5,{price}" for price in prices)))


def test_column_names_are_preserved_verbatim(load_csv):
    dataset = load_csv(TABLE_TEXT.replace("a,", "column1,", 1))
    assert dataset.columns == ("column1", "bé")
    dataset = load_csv(TABLE_TEXT.replace(HEADER, "Y,y,v"), label="y")
    assert (dataset.columns, dataset.label) == (("Y", "v"), "y")


def test_label_column_is_reported_and_y_is_fallback(load_csv):
    dataset = load_csv(TABLE_TEXT.replace(HEADER, "x,y,cluster"))
    assert "label column 'y'" in repr(dataset)
    dataset = load_csv(TABLE_TEXT.replace(HEADER, "x,label,y"))
    assert (dataset.columns, dataset.label) == (("x", "y"), "label")


def test_unicode_minus_sign_is_parsed(load_csv):
    dataset = load_csv(join_lines("a;label", *["\N{MINUS SIGN}1,5;0", "2;1"] * 5))
    assert np.unique(dataset.x_train).tolist() == [-1.5, 2]


def test_title_is_reported(load_csv):
    assert "title 'May' on line 2 skipped" in repr(load_csv(f"\nMay,,\n{TABLE_TEXT}"))


def test_period_is_decimal_separator_in_semicolon_file_without_commas(load_csv):
    dataset = load_csv(join_lines("n;label", *["950;0", "1.200;1"] * 5))
    assert np.unique(dataset.x_train).tolist() == pytest.approx([1.2, 950])


@pytest.mark.parametrize(
    ("test_file_text", "error_pattern"),
    [
        ("a,Label,b\n1,0,2\n", "test.csv lacks the column 'bé'. .* line 1 has 'a'"),
        ("1,0,2\n", "test.csv lacks the column 'a', 'bé'. It has no header"),
        ("a,Label,bé\n1,0,2\n1,,2\n", "test.csv, line 3, has an empty cell"),
    ],
)
def test_directory_rejects_test_file_inconsistent_with_training_file(
    tmp_path, test_file_text, error_pattern
):
    (tmp_path / "train.csv").write_text(TABLE_TEXT, "utf-8")
    (tmp_path / "test.csv").write_text(test_file_text, "utf-8")
    with pytest.raises(ValueError, match=error_pattern):
        km.load_data(tmp_path)


def test_directory_reports_extra_columns_of_test_file(tmp_path):
    (tmp_path / "train.csv").write_text(TABLE_TEXT, "utf-8")
    (tmp_path / "test.csv").write_text("a,label,bé,note\n1,0,2,x\n", "utf-8")
    dataset = km.load_data(tmp_path)
    assert dataset.x_test.tolist() == [[1, 2]]
    assert "in test.csv, 'note' left out" in repr(dataset)


def test_gzip_checksum_is_verified(load_csv):
    content = gzip.compress(TABLE_TEXT.encode(), compresslevel=0)
    for corrupt_content in (content.replace(b"\n0.5,", b"\n9.5,"), content[:-20]):
        with pytest.raises(ValueError, match="truncated or corrupt"):
            load_csv(corrupt_content, "table.csv.gz")


def test_long_label_uses_memory_proportional_to_file_size(load_csv):
    text = join_lines("a,label", *["1,x", "2,y"] * 20_000, f"3,{'z' * 1000}")
    load_csv(TABLE_TEXT)
    tracemalloc.start()
    dataset = load_csv(text)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.classes == ("x", "y", "z" * 1000)
    assert peak_bytes < 100 * len(text)


def test_column_limit_applies_before_rows_are_read(load_csv):
    rows = ["1" + ",2" * 49_999] * 200
    with pytest.raises(ValueError, match="line 1, has 50,000 columns"):
        load_csv(join_lines(*rows).encode() + b"\xff")
    dataset = load_csv(
        join_lines(*(f"{i % 2}" + ",2" * 4998 for i in range(20))), label="0"
    )
    assert dataset.x_train.shape == (16, 4998)
