"""TensorFlow Datasets, read through array_record so that TensorFlow is not needed."""

import io
import threading
from functools import partial
from typing import IO, Any

from filelock import FileLock

from mcua_jax.data.dataset import Dataset, Example, side_named
from mcua_jax.errors import UserError
from mcua_jax.files import cache_folder
from mcua_jax.progress import log, progress


def read_tfds(name: str) -> Dataset:
    """Any set with one image and one class label. Its own train, validation and test splits are obeyed."""
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise UserError("tfds: sources need the `tfds` extra. In the checkout: pip install '.[tfds]'") from error
    builder = _prepared(tfds, name)
    image, label = builder.info.supervised_keys or ("image", "label")
    features = builder.info.features
    if not (
        image in features
        and isinstance(features[image], tfds.features.Image)
        and label in features
        and isinstance(features[label], tfds.features.ClassLabel)
    ):
        raise UserError(f"tfds:{name} is not a set of images with one class label each.")
    splits = builder.as_data_source(decoders={image: tfds.decode.SkipDecoding()})
    lock = threading.Lock()

    def encoded(records: Any, index: int) -> IO[bytes]:
        with lock:
            return io.BytesIO(records[index][image])

    examples = []
    for split, records in splits.items():
        side = side_named(split) if len(splits) > 1 else ""
        if side is None:
            raise UserError(f"tfds:{name} has a split called {split!r}. Only train, validation and test are known.")
        numbers = [int(records[index][label]) for index in progress(range(len(records)), split, len(records))]
        if hidden := sum(number < 0 for number in numbers):
            log.warning(f"tfds:{name} hides the labels of {hidden} {split} images, so they are left out.")
        for index in (index for index, number in enumerate(numbers) if number >= 0):
            class_name = features[label].int2str(numbers[index])
            examples.append(Example(f"{split}/{index}", partial(encoded, records, index), class_name, side=side))
    return Dataset(name, tuple(examples))


def _prepared(tfds: Any, name: str) -> Any:
    from mcua_jax.data.tfds_prepare import prepare

    try:
        builder = tfds.builder(name, file_format="array_record")
        if builder.is_prepared():
            return builder
        folder = cache_folder() / "data" / f"tfds-{builder.name}"
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            # Another process of the same job may have prepared it meanwhile.
            builder = tfds.builder(name, file_format="array_record")
            if not builder.is_prepared():
                prepare(builder, folder)
        return builder
    except UserError:
        raise
    except Exception as error:  # a set's own preparation code may raise anything
        reason = (str(error).strip() or repr(error)).splitlines()[0]
        if "No module named 'tensorflow'" in str(error):
            reason = "TFDS needs TensorFlow to prepare this set, though not to read it. Run: pip install tensorflow"
        raise UserError(f"Could not prepare tfds:{name}: {reason}") from error
