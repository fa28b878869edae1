"""TFRecords that TensorFlow wrote give the values that it reads, and it reads what pack writes."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.train import BytesList, Feature, FeatureList, FloatList, Int64List

import feedline as fl

folder, public = map(Path, sys.argv[1:])
rng = np.random.default_rng(0)


def integers(count):
    return Feature(int64_list=Int64List(value=rng.integers(-(2**63), 2**63 - 1, count)))


def floats(count):
    return Feature(float_list=FloatList(value=rng.normal(size=count)))


def strings(count):
    return Feature(bytes_list=BytesList(value=[rng.bytes(9000 * n) for n in range(count)]))


def message(n, with_lists):
    context = {"one": integers(1), "three": floats(3), "ragged": integers(n), "blob": strings(1)}
    context = tf.train.Features(feature=context | {"blobs": strings(n % 3)})
    if not with_lists:
        return tf.train.Example(features=context)
    lists = {"ids": [integers(1)] * n, "mel": [floats(4)] * n, "frames": [strings(1)] * n}
    lists["uneven"] = [floats(step) for step in range(n)]
    lists = {name: FeatureList(feature=steps) for name, steps in lists.items()}
    return tf.train.SequenceExample(context=context, feature_lists={"feature_list": lists})


def flat(value):
    if isinstance(value, list):
        return [item for part in value for item in flat(part)]
    return [value] if isinstance(value, bytes) else np.ravel(value).tolist()


def values(feature):
    return list(getattr(feature, feature.WhichOneof("kind")).value)


def compare(path, compression=""):
    data = fl.open(path)
    records = list(tf.data.TFRecordDataset(path, compression))
    assert len(data) == len(records) > 0
    for sample, record in zip(data, records, strict=True):
        parsed = tf.train.SequenceExample.FromString(record.numpy())
        expected = {name: values(feature) for name, feature in parsed.context.feature.items()}
        for name, steps in parsed.feature_lists.feature_list.items():
            assert len(sample[name]) == len(steps.feature)
            expected[name] = [item for step in steps.feature for item in values(step)]
        assert {name: flat(value) for name, value in sample.items()} == expected
    return data


for compression in ("", "GZIP", "ZLIB"):
    for with_lists in (False, True):
        path = str(folder / f"{compression}{with_lists}.tfrecord")
        with tf.io.TFRecordWriter(path, compression) as writer:
            for n in range(5):
                writer.write(message(n, with_lists).SerializeToString())
        schema = compare(path, compression).schema
shapes = {name: field.shape for name, field in schema.items() if field.dtype}
assert shapes == {"one": (), "three": (3,), "ragged": (None,), "ids": (None,), "mel": (None, 4)}, (
    shapes
)
for path in public.glob("formats/tfrecord/*"):
    compare(str(path))

# And the other way around.
columns = {
    "label": rng.integers(-9, 9, 6),
    "score": rng.normal(size=(6, 2)).astype(np.float32),
    "exact": rng.normal(size=6),
    "pixels": rng.integers(0, 256, (6, 4, 5, 3), np.uint8),
    "tokens": [np.arange(n, dtype=np.int32) for n in range(6)],
    "text": [f"é{n}" for n in range(6)],
}
one = tf.io.FixedLenFeature
features = {name: one([], tf.string) for name in ("__key__", "exact", "pixels", "text")}
features |= {"label": one([], tf.int64), "score": one([2], tf.float32)}
features |= {"pixels/shape": one([3], tf.int64), "tokens": tf.io.RaggedFeature(tf.int64)}
for compression in (None, "gzip"):
    out = folder / f"packed-{compression}"
    report = fl.pack(fl.from_arrays(columns), out, "tfrecord", shards=2, compression=compression)
    paths = [str(out / name) for name in report["files"]]
    records = list(tf.data.TFRecordDataset(paths, (compression or "").upper()))
    assert len(records) == 6
    for record in records:
        parsed = tf.io.parse_single_example(record, features)
        pixels = tf.reshape(tf.io.decode_raw(parsed["pixels"], tf.uint8), parsed["pixels/shape"])
        parsed |= {"pixels": pixels, "exact": tf.io.decode_raw(parsed["exact"], tf.float64)[0]}
        row = int(parsed["__key__"].numpy())
        assert parsed["text"].numpy().decode() == columns["text"][row]
        for name in columns.keys() - {"text"}:
            assert np.array_equal(parsed[name], columns[name][row]), name
