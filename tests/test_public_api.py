"""The released names, signatures, commands and registered classes match the snapshot.

`public_api.ini` has one entry for each. Add an entry for each newly documented name.
"""

import configparser
import inspect
import operator
import re
from pathlib import Path

import keras
import pytest

import keras_maxout as km
from keras_maxout_cli import main

REPOSITORY_ROOT = Path(__file__).parents[1]
API_SNAPSHOT = configparser.ConfigParser(delimiters=[" = "], interpolation=None)
API_SNAPSHOT.optionxform = str
API_SNAPSHOT.read(Path(__file__).with_name("public_api.ini"), "utf-8")


def format_signature(api_object):
    """Returns the snapshot entry of `api_object`, without type annotations."""
    if inspect.ismodule(api_object):
        return "module"
    if isinstance(api_object, dict):
        return " ".join(api_object)
    if not callable(api_object):
        return "attribute"
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for name, parameter in inspect.signature(api_object).parameters.items()
        if name != "self" and not name.startswith("_")
    ]
    return str(inspect.Signature(parameters))


def list_reference_names():
    """Returns each name that docs/reference.md renders, without the package prefix."""
    page_text = (REPOSITORY_ROOT / "docs/reference.md").read_text("utf-8")
    directives = re.findall(
        r"::: keras_maxout\.(\S+)(?:\n.*members: \[(.*?)\])?", page_text
    )
    reference_names = []
    for object_name, members_text in directives:
        reference_names.append(object_name)
        reference_names += [
            f"{object_name}.{member_name}"
            for member_name in re.findall(r"\w+", members_text)
        ]
    return reference_names


def test_signatures_match_snapshot():
    expected_signatures = dict(API_SNAPSHOT["signatures"])
    actual_signatures = {
        name: format_signature(operator.attrgetter(name)(km))
        for name in expected_signatures
    }
    assert actual_signatures == expected_signatures


def test_snapshot_covers_exported_and_documented_names():
    documented_names = list_reference_names()
    assert "IndexSets.from_mask" in documented_names
    assert {*km.__all__, *documented_names} <= set(API_SNAPSHOT["signatures"])


def test_registered_names_match_snapshot():
    class_name_by_registered_name = {
        registered_name: custom_object.__name__
        for registered_name, custom_object in keras.saving.get_custom_objects().items()
        if registered_name.startswith("keras_maxout>")
    }
    assert class_name_by_registered_name == dict(API_SNAPSHOT["registered classes"])


@pytest.mark.parametrize("command_name", API_SNAPSHOT["commands"])
def test_command_flags_match_snapshot(capsys, command_name):
    with pytest.raises(SystemExit):
        main([command_name, "--help"])
    usage_text, _, _ = capsys.readouterr().out.partition("\n\n")
    assert (
        re.findall(r"--[a-z-]+", usage_text)
        == API_SNAPSHOT["commands"][command_name].split()
    )


def test_extras_match_snapshot():
    setup_config = configparser.ConfigParser()
    setup_config.read(REPOSITORY_ROOT / "setup.cfg", "utf-8")
    expected_extras = API_SNAPSHOT["packaging"]["extras"].split()
    assert list(setup_config["options.extras_require"]) == expected_extras
