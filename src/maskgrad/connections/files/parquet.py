"""Parquet files, read by PyArrow. In messages, the names of the columns count as line 1."""

import dataclasses
import io
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from maskgrad.connections.edges import EdgeList, choose_columns
from maskgrad.connections.files.collector import EdgeCollector
from maskgrad.connections.files.matrix import read_matrix
from maskgrad.connections.files.options import ReadOptions
from maskgrad.connections.files.rows import CellGrid
from maskgrad.errors import MaskError


def read_parquet(stream: io.BufferedReader, options: ReadOptions) -> EdgeList:
    """Read a list of edges, or a matrix if `rows=` is given."""
    if options.header is False or options.skip or options.format == "gmt":
        raise MaskError(
            "A Parquet file is one table with named columns. Leave out header=, skip= and format=."
        )
    try:
        file = pq.ParquetFile(stream)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        options.check_byte_count(sum(group.total_byte_size for group in groups))
        if options.rows is None:
            return _read_list(file, options)
        options = dataclasses.replace(options, header=True, comment=False)
        return read_matrix(CellGrid(_matrix_rows(file), options), options)
    except (pa.ArrowException, OSError) as error:
        raise MaskError(
            f"Cannot read the Parquet data as names and numbers ({error}). Save the file again."
        ) from None


def _read_list(file: pq.ParquetFile, options: ReadOptions) -> EdgeList:
    options.check_edge_count(file.metadata.num_rows)
    schema = file.schema_arrow
    numeric = [i for i, field in enumerate(schema) if _is_numeric(field.type)]
    try:
        columns = choose_columns(schema.names, options.choice, numeric)
    except MaskError as error:
        raise MaskError(f"{error} For an adjacency matrix, pass rows=.") from None
    collector, line, size = EdgeCollector(options, "\t"), 2, 0
    wanted = [schema.names[column] for column in columns if column is not None]
    for batch in file.iter_batches(columns=wanted, use_threads=False):
        # The declared size counts a repeated name only once.
        options.check_byte_count(size := size + batch.nbytes)
        cells = [_as_text(batch[name]) for name in wanted]
        collector.add(range(line, line + len(batch)), *cells)
        line += len(batch)
    return collector.build()


def _matrix_rows(file: pq.ParquetFile) -> Iterator[list[str]]:
    """pandas stores its index last, but the labels of a matrix's rows come first."""
    schema = file.schema_arrow
    stored = (schema.pandas_metadata or {}).get("index_columns", ())
    index = [name for name in stored if isinstance(name, str)]
    others = [name for name in schema.names if name not in index]
    yield [""] * len(index) + others
    for batch in file.iter_batches(batch_size=256, use_threads=False):
        columns = [_as_text(batch[name], missing="NA").to_pylist() for name in index + others]
        yield from map(list, zip(*columns, strict=True))


def _as_text(column: pa.Array, missing: str = "") -> pa.Array:
    """Floats are widened first, so that their text gives back their exact value."""
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
    return column.cast(pa.string()).fill_null(missing)


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
