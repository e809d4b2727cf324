"""A program that follows the manual of a release keeps working."""

import json

import interface

#: Released names that have gone or changed. The changelog has the upgrade step for each.
BROKEN = set()


def test_every_name_in_a_released_manual_takes_the_released_arguments(root):
    released = json.loads((root / "tests" / "fixtures" / "0.2.0" / "interface.json").read_text())
    today = interface.describe()
    assert released.keys() - today.keys() - BROKEN == set()
    for name in released.keys() - BROKEN:
        if (old := released[name]) is not None:
            new = today[name]
            positional = [it for it in old if it[1].startswith("POSITIONAL")]
            assert new[: len(positional)] == positional, name
            assert [it for it in old if it not in new] == [], name
            assert [it for it in new if it not in old and it[2] == "required"] == [], name
