"""Reads tensorflow-datasets through Grain, without TensorFlow."""

from collections.abc import Iterator

import grain
import tensorflow_datasets as tfds
import tensorflow_datasets.question_answering  # Importing these two registers their builders.
import tensorflow_datasets.text

from stepwiser_jax.data.records import Record, Renames
from stepwiser_jax.runtime.errors import UserError
from stepwiser_jax.tasks.task import HELD_OUT_FIRST, Split


def read_tfds(name: str, renames: Renames | None) -> Iterator[tuple[Split, Record]]:
    """(split, row) for the train, validation and test splits of a data set, which is built if need be."""
    # Otherwise it asks Google Cloud Storage, and so the metadata server, for a prepared copy.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        builder = tfds.builder(name, try_gcs=False, file_format="array_record")
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # Builders raise whatever their downloads do.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"can't prepare tfds:{name} ({reason}). Check the name and network, or give a file."
        ) from None
    for split in HELD_OUT_FIRST:
        if split in builder.info.splits:
            for index, row in enumerate(grain.MapDataset.source(builder.as_data_source(split))):
                fields = {
                    key: value.decode() if isinstance(value, bytes) else value for key, value in row.items()
                }
                yield split, Record.of(fields, f"tfds:{name}, {split} row {index + 1}", renames)
