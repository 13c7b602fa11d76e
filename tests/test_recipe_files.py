"""How a recipe is read, and how options go on top of it."""

import pytest

from ctrlkit.errors import CtrlkitError
from ctrlkit.training.settings import TrainingSettings


@pytest.fixture
def create(tmp_path):
    def create(text, **options):
        (tmp_path / "recipe.yaml").write_text("attributes: [word_count, character_count]\n" + text)
        return TrainingSettings.create(tmp_path / "recipe.yaml", **options)

    return create


def test_mappings_merge_and_options_win(create):
    text = (
        "bounds: {word_count: [1, 10], character_count: [1, 60]}\nmax_steps: 3\nresume: true\n"
        "attribute_settings: {a: {x: 1, y: 2}, b: {z: 3}}"
    )
    options = {"bounds": {"character_count": (1, 100)}, "attribute_settings": {"a": {"y": 5}}}
    settings = create(text, **options, epochs=2, overwrite=True)
    assert settings.bounds == {"word_count": [1, 10], "character_count": (1, 100)}
    assert settings.attribute_settings == {"a": {"x": 1, "y": 5}, "b": {"z": 3}}
    assert (settings.epochs, settings.max_steps, settings.resume) == (2, None, False)
    assert create(text).max_steps == 3 and create(text, epochs=2, max_steps=7).max_steps == 7


@pytest.mark.parametrize(
    ("typed", "ends"),
    [
        ("1:20", [1, 20]),
        ("-1:1", [-1, 1]),
        ("1:20.5", [1, 20.5]),
        ("'0:90'", [0, 90]),
        ("[1e-3, 1]", [0.001, 1]),
    ],
)
def test_bounds_may_be_written_as_on_the_command_line(create, typed, ends):
    assert create(f"bounds:\n  word_count: {typed}").bounds == {"word_count": ends}


def test_numbers_and_text_are_read_as_meant(create):
    settings = create("learning_rate: 5e-5\ndevice: cuda:1\nsplit: '1e5'\nfull: yes")
    assert (settings.learning_rate, settings.device, settings.split) == (5e-5, "cuda:1", "1e5")
    assert settings.full is True


@pytest.mark.parametrize(
    "broken", ["\tseed: 1", "seed: 1: 2", "model: 'open", "seed: !!python/name:os.getcwd"]
)
def test_broken_yaml_names_its_line(create, broken):
    with pytest.raises(CtrlkitError, match=r"recipe\.yaml .*line 3") as caught:
        create(f"epochs: 1\n{broken}\n")
    assert "\n" not in str(caught.value)
