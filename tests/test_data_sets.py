"""Folders, Parquet files, Hub ids and Python objects."""

import gzip

import datasets
import pytest
from rows import PAIRS, RECORDS, message_of, pairs

from ctrlkit.data.reading import read_rows


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.getbasetemp() / "datasets")


def test_python_objects():
    dataset = datasets.Dataset.from_list(RECORDS)
    for source in (RECORDS, iter(RECORDS), dataset, dataset.with_format("numpy")):
        assert pairs(read_rows(source)) == PAIRS
    assert "one split" in message_of(datasets.DatasetDict(train=dataset))
    assert "is empty" in message_of([])


def test_parquet_is_read_quietly_and_leaves_nothing_behind(tmp_path, capfd):
    path = tmp_path / "rows [1].PARQUET"
    with path.open("wb") as file:
        datasets.Dataset.from_list(RECORDS).to_parquet(file)
    capfd.readouterr()
    assert pairs(read_rows(path)) == PAIRS
    assert capfd.readouterr() == ("", "") and list(tmp_path.iterdir()) == [path]
    assert "no split 'test'" in message_of(path, split="test")


def test_a_folder_laid_out_like_a_hub_data_set(write, tmp_path, capfd):
    files = {"a/train.parquet": RECORDS, "a/test.parquet": RECORDS[:1], "b/train.parquet": RECORDS[1:]}
    for name, records in files.items():
        datasets.Dataset.from_list(records).to_parquet(write(name, ""))
    configs = "".join(f"- config_name: {name}\n  data_dir: {name}\n" for name in "ab")
    write("README.md", f"---\nconfigs:\n{configs}---\n")
    before = sorted(tmp_path.rglob("*"))
    capfd.readouterr()
    assert pairs(read_rows(f"{tmp_path}:a")) == PAIRS
    assert pairs(read_rows(f"{tmp_path}:a", split="test")) == PAIRS[:1]
    assert pairs(read_rows(f"{tmp_path}:b")) == PAIRS[1:]
    assert capfd.readouterr() == ("", "") and sorted(tmp_path.rglob("*")) == before
    assert not datasets.are_progress_bars_disabled()
    assert "--split: train, test" in message_of(f"{tmp_path}:a", split="dev")
    assert "no config 'c'" in message_of(f"{tmp_path}:c")
    assert "Its configs: a, b" in message_of(tmp_path)


def test_text_files_in_a_folder_stay_text(write, tmp_path):
    assert "holds data files" in message_of(tmp_path)
    write("train-1.csv", "prompt,answer\nQ,007\n")
    write("train-2.csv", "prompt,answer\nQ,NA\n")
    assert pairs(read_rows(tmp_path)) == [("Q", "007"), ("Q", "NA")]


def test_a_compressed_csv_file_in_a_folder_keeps_na(write, tmp_path):
    write("train.csv.gz", gzip.compress(b"prompt,answer\nQ,null\nQ,NA\nQ,\n"))
    assert [row.answer for row in read_rows(tmp_path)] == ["null", "NA", ""]


def test_a_saved_data_set(tmp_path):
    datasets.DatasetDict(validation=datasets.Dataset.from_list(RECORDS)).save_to_disk(tmp_path)
    assert pairs(read_rows(tmp_path)) == pairs(read_rows(tmp_path / "validation")) == PAIRS


@pytest.mark.parametrize("typed", ["rows.jsonl", "nowhere/rows.CSV", "data/train", "dolly", "./a/b", ""])
def test_a_missing_file_is_not_taken_for_a_hub_id(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    assert f"'{typed}' does not exist" in message_of(typed)


def test_a_hub_id_that_cannot_be_reached():
    assert "taken for a Hub id" in message_of("someone/rows-2.5:default")
