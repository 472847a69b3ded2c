"""Parquet files as Hugging Face writes them: a column of image files and a column of labels."""

import json
from collections.abc import Iterator
from typing import Any

from convforge_engine.data.members import CHUNK_BYTES, Member, Spool
from convforge_engine.data.naming import clean_path, listed, split_mentioned
from convforge_engine.data.readers.examples import ImageFile, label_text
from convforge_engine.data.readers.tables import column_key, label_columns, no_label_column
from convforge_engine.data.upload import Upload, UploadError, reading

BATCH_BYTES = 2**24


def read_parquet(shards: list[Member], spool: Spool, upload: Upload) -> list[ImageFile]:
    import pyarrow.parquet

    found: list[ImageFile] = []
    for shard in shards:
        with reading(shard.name, "Parquet"), shard.open() as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=CHUNK_BYTES, pre_buffer=False)
            upload.check_count(len(found) + table.metadata.num_rows)
            for image in _read_shard(shard, table, spool, upload):
                found.append(image)
                upload.progress("unpacking", len(found))
    return found


def _read_shard(shard: Member, table: Any, spool: Spool, upload: Upload) -> Iterator[ImageFile]:
    split = split_mentioned(shard.name) or "train"
    image_column = _image_column(shard, table.schema_arrow)
    labels = _labels(shard, table, image_column)
    if not any(labels):
        upload.skip_unlabelled(shard.name)
        return
    rows = max(1, min(1024, BATCH_BYTES * len(labels) // shard.size))
    batches = table.iter_batches(rows, columns=[image_column], use_threads=False)
    cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
    for number, (cell, label) in enumerate(zip(cells, labels, strict=True), 1):
        content, path = (
            (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        )
        name = clean_path(path or "") or f"{shard.name} row {number}"
        if label is None:
            upload.skip(name, "it has no label")
        elif content is None:
            upload.skip(name, f"{shard.base} does not hold its pixels")
        else:
            yield ImageFile(spool.add(name, [content]), label, split)


def _image_column(shard: Member, schema: Any) -> str:
    from pyarrow import types

    def holds_files(kind: Any) -> bool:
        if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
            kind = kind.field("bytes").type
        return bool(
            types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)
        )

    columns: list[str] = [field.name for field in schema if holds_files(field.type)]
    named = [name for name in columns if column_key(name) in ("image", "img")]
    if len(named or columns) != 1:
        raise UploadError(
            f"{shard.name} needs one column of image files, named image. "
            f"It has {listed(schema.names, 8)}."
        )
    return (named or columns)[0]


def _labels(shard: Member, table: Any, image_column: str) -> list[str | None]:
    schema = table.schema_arrow
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    others = [name for name in schema.names if name != image_column]
    classes = {
        name: features[name]["names"]
        for name in others
        if isinstance(features.get(name), dict) and features[name].get("names")
    }
    named = [others[at] for at in label_columns(others)]
    columns = [name for name in named if name in classes] or named or list(classes) or others
    if not columns:
        return []
    if len(columns) > 1:
        raise no_label_column(shard.name, schema.names)
    column = table.read(columns).column(0)
    if column.type.num_fields:
        raise UploadError(
            f"{shard.name} has a list of labels for each image. It can have only one."
        )
    texts = [label_text(value) for value in column.to_pylist()]
    if columns[0] not in classes:  # -1 means no label, except as the opposite of 1
        signs = "0" not in texts and ("1" in texts or split_mentioned(shard.name) != "test")
        return texts if signs else [None if text == "-1" else text for text in texts]
    names = {str(at): label_text(name) or str(name) for at, name in enumerate(classes[columns[0]])}
    if unknown := set(texts) - names.keys() - set(names.values()) - {None, "-1"}:
        raise UploadError(
            f"{shard.name} has the labels {listed(unknown)}, but names only {len(names)} classes."
        )
    return [None if text in (None, "-1") else names.get(text or "", text) for text in texts]
