"""Sources that Arrow holds: Parquet files, saved data sets and Hub data sets."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ctrlkit.data.records import Record, Scope, as_records, choose_split
from ctrlkit.errors import CtrlkitError, explaining
from ctrlkit.libraries import Library

datasets, parquet = Library("datasets"), Library("pyarrow.parquet")

_BATCH_ROWS = 1000


def parquet_records(path: Path, scope: Scope) -> Iterator[Record]:
    with parquet.ParquetFile(path, pre_buffer=False) as file:
        scope.check(str(path), rows=file.metadata.num_rows)
        columns = file.schema_arrow.names
        batches = file.iter_batches(_BATCH_ROWS, columns=list(filter(scope.loads, columns)))
        yield from as_records(str(path), enumerate(_rows(str(path), batches, columns, scope), 1))


def dataset_records(name: str, dataset: Any, scope: Scope) -> Iterator[Record]:
    scope.check(name, rows=len(dataset))
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return as_records(name, enumerate(_rows(name, batches, dataset.column_names, scope), 1))


def _rows(name: str, batches: Iterable[Any], columns: list[str], scope: Scope) -> Iterator[dict[str, Any]]:
    """A column that can't be used keeps its name, for messages, but its cells are not loaded."""
    for batch in batches:
        used = batch.select(list(filter(scope.loads, columns)))
        scope.check(name, size=used.nbytes)
        for cells in used.to_pylist():
            yield {column: _unpadded(cells.get(column)) for column in columns}


def _unpadded(cell: Any) -> Any:
    """Arrow gives an object the keys of every row's object, with null for those that it never had."""
    return {key: part for key, part in cell.items() if part is not None} if isinstance(cell, dict) else cell


def _builder(location: str, config: str | None) -> Any:
    try:
        return datasets.load_dataset_builder(location, config)
    except ValueError as error:
        names = datasets.get_dataset_config_names(location)
        if config in names or (config is None and len(names) < 2):
            raise
        wrong = f"has no config '{config}'" if config else "has several configs"
        raise CtrlkitError(
            f"{location} {wrong}. Choose one, as in {location}:{names[0]}. Its configs: {', '.join(names)}."
        ) from error


def load_split(
    location: str, config: str | None, split: str | None, scope: Scope, is_ours: Callable[[Path], bool]
) -> Any:
    """A data set mapped from disk, or a folder's files: the library's readers guess types and hide rows."""
    folder = Path(location)
    remedy = (
        "Check that the folder holds data files."
        if folder.is_dir()
        else "It is not a file, so it was taken for a Hub id. Check the id, your connection and your access."
    )
    with explaining(f"Can't read {location}", remedy, by_cause=True), ExitStack() as after:
        if not datasets.are_progress_bars_disabled():
            after.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        if (folder / "dataset_dict.json").exists() or (folder / "state.json").exists():
            saved = datasets.load_from_disk(location)
            return choose_split(location, saved if isinstance(saved, Mapping) else {"train": saved}, split)
        builder = _builder(location, config)
        files = list(map(Path, choose_split(location, builder.config.data_files, split)))
        if folder.is_dir() and all(map(is_ours, files)):
            return files
        if builder.info.splits:
            scope.check(location, rows=choose_split(location, builder.info.splits, split).num_examples or 0)
        if builder.name == "csv":
            builder = datasets.load_dataset_builder(location, config, keep_default_na=False)
        builder.download_and_prepare()
        return choose_split(location, builder.as_dataset(), split)
