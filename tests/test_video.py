"""Clips from folders of frames and from video files."""

import io
import logging
import pickle
import time

import av
import numpy as np
import pytest
from scipy import stats

import feedline as fl
from feedline import ops
from feedline.video import DecodeVideo
from media_support import video_file, write_frames
from shards import tar_bytes
from support import MEAN, STD, apply, encode, frozen, keys, photograph, write_files


def numbers_in(clip):
    return clip[:, 0, 0, 0].tolist()


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    lengths = {"run/a": 30, "run/b": 3, "sit/c": 12}
    return write_frames(tmp_path_factory.mktemp("frames"), lengths)


def clips(frames, *arguments):
    data = fl.open(frames, format="frame_folder")
    return data.map(ops.SampleFrames(*arguments), ops.DecodeImage())


def test_a_folder_of_frames_gives_clips_in_the_order_of_their_numbers(frames):
    data = clips(frames, 4, 3, "center")
    assert (keys(data), data.classes) == (["run/a", "run/b", "sit/c"], ["run", "sit"])
    (batch,) = loader = fl.Loader(data, 3)
    assert (batch["video"].shape, batch["label"].tolist()) == ((3, 4, 24, 32, 3), [0, 0, 1])
    assert list(map(numbers_in, batch["video"])) == [[10, 13, 16, 19], [0, 2, 2, 2], [1, 4, 7, 10]]
    assert loader.stats()["events"]["clips_padded"] >= 1
    assert numbers_in(clips(frames, 3, 1, "uniform")[0]["video"]) == [5, 15, 25]


def test_random_clips_are_uniform(frames):
    stretches = clips(frames, 4, 7)
    segments = clips(frames, 3, 1, "segments")
    found = np.array([numbers_in(stretches.sample(0, seed)["video"]) for seed in range(400)])
    assert (np.diff(found) == 7).all()
    assert stats.chisquare(np.bincount(found[:, 0], minlength=9)).pvalue > 1e-4
    found = np.array([numbers_in(segments.sample(0, seed)["video"]) for seed in range(200)])
    assert (found // 10 == [0, 1, 2]).all()
    assert len(np.unique(found)) == 30


def test_every_frame_gets_the_same_parameters():
    stills = [np.asarray(photograph(50, 60, seed)) for seed in range(3)]
    transforms = [
        ops.RandomResizedCrop(24),
        ops.RandomHorizontalFlip(),
        ops.RandAugment(),
        ops.ColorJitter(0.4, 0.4),
        ops.Normalize(MEAN, STD),
        ops.RandomErasing(),
    ]
    for seed in range(20):
        expected = [apply(still, transforms, seed=seed) for still in stills]
        np.testing.assert_array_equal(apply(np.stack(stills), transforms, seed=seed), expected)


def test_bad_frames_are_named(tmp_path):
    write_frames(tmp_path, {"cut": 3, "uneven": 3})
    write_files(tmp_path, {"cut/1.png": b"no", "uneven/2.png": encode(photograph(9, 9), "PNG")})
    for index, problem in enumerate(["cut.*frame 1", "uneven.*frame 2.*but the first is"]):
        with pytest.raises(fl.SampleError, match=problem):
            clips(tmp_path, 3)[index]


def all_frames(file):
    with av.open(io.BytesIO(file)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


@pytest.mark.parametrize(
    ("extension", "codec"),
    [("mp4", "libx264"), ("mkv", "libx264"), ("webm", "libvpx-vp9"), ("avi", "mpeg4")],
)
def test_seeking_gives_the_frames_of_a_whole_decode(tmp_path, extension, codec):
    file = video_file(60, extension, codec)
    data = fl.open(write_files(tmp_path, {f"run/a.{extension}": file}))
    whole = all_frames(file)
    for step, expected in [
        (DecodeVideo(4, 5, "center"), [22, 27, 32, 37]),
        (DecodeVideo(3, sampling="uniform"), [10, 30, 50]),
        (DecodeVideo(3, 40), [0, 40, 59]),
    ]:
        np.testing.assert_array_equal(data.map(step)[0]["video"], whole[expected])
    starts = set()
    for seed in range(25):
        clip = data.map(DecodeVideo(3, 2)).sample(0, seed)["video"]
        (start,) = np.flatnonzero((whole == clip[0]).all((1, 2, 3)))
        np.testing.assert_array_equal(clip, whole[start : start + 5 : 2])
        starts.add(start)
    assert len(starts) > 10


def test_only_the_frames_from_the_keyframe_on_are_decoded(monkeypatch):
    decode_from = fl.video._Video._decode_from
    decoded = []
    monkeypatch.setattr(
        fl.video._Video,
        "_decode_from",
        lambda *own: (decoded.append(None) or pair for pair in decode_from(*own)),
    )
    fl.from_arrays({"video": [video_file(120)]}).map(DecodeVideo(2, sampling="uniform"))[0]
    assert 2 <= len(decoded) <= 2 * 12


def test_videos_in_shards_feed_the_image_ops_on_any_executor(tmp_path):
    members = [(f"{number}.mp4", video_file(20 + number)) for number in range(4)]
    data = fl.open(write_files(tmp_path, {"0.tar": tar_bytes(members)}))
    data = data.map(DecodeVideo(4, 2), ops.RandomResizedCrop(16), ops.Normalize(MEAN, STD))
    batches = list(fl.Loader(data, 2))
    assert batches[0]["video"].shape == (2, 4, 3, 16, 16)
    with fl.Loader(pickle.loads(pickle.dumps(data)), 2, executor="process") as loader:
        assert list(map(frozen, loader)) == list(map(frozen, batches))


@pytest.mark.parametrize("keep", [0, 0.01, 0.5, 0.95])
@pytest.mark.parametrize("flags", ["", "faststart"])
def test_a_video_that_is_cut_short_is_a_bad_sample(tmp_path, keep, flags):
    (tmp_path / "whole.mp4").write_bytes(video_file(40))
    with (
        av.open(tmp_path / "whole.mp4") as source,
        av.open(tmp_path / "cut.mp4", "w", options={"movflags": flags} if flags else {}) as target,
    ):
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    file = (tmp_path / "cut.mp4").read_bytes()
    (tmp_path / "cut.mp4").write_bytes(file[: int(keep * len(file))])
    data = fl.open(tmp_path).map(DecodeVideo(2))
    with pytest.raises(fl.SampleError, match=r"DecodeVideo failed on .*cut\.mp4"):
        data[0]
    assert next(iter(fl.Loader(data, 2, on_error="replace"))).valid.tolist() == [False, True]


def test_a_matroska_file_that_is_cut_short_is_a_bad_sample():
    file = video_file(100, "webm", "libvpx-vp9")
    with pytest.raises(fl.SampleError, match="cut short"):
        fl.from_arrays({"video": [file[: len(file) // 2]]}).map(DecodeVideo(2))[0]


def test_short_videos_are_logged_and_clips_can_be_erased_and_mixed(caplog):
    data = fl.from_arrays({"video": [video_file(5)] * 2, "label": [0, 1]})
    data = data.map(DecodeVideo(7), ops.Normalize(-1, 1), ops.RandomErasing(1), ops.CutMix(1, 2))
    (batch,) = fl.Loader(data, 2)
    assert (batch["video"].shape, batch["label"].shape) == ((2, 7, 3, 48, 64), (2, 2))
    assert (batch["video"] == 0).any()
    assert caplog.text.count("too short") == 1


def test_short_videos_are_logged_once_by_workers_that_meet_them_together(caplog, monkeypatch):
    def dawdle(record):
        time.sleep(0.2)
        return True

    monkeypatch.setattr(logging.getLogger("feedline"), "filters", [dawdle])
    data = fl.from_arrays({"video": [video_file(5)] * 8}).map(DecodeVideo(11))
    list(fl.Loader(data, 1, workers=4))
    assert caplog.text.count("too short") == 1


def test_videos_are_packed_only_with_their_contents(frames, tmp_path):
    files = fl.open(write_files(tmp_path / "videos", {"run/a.mp4": video_file(9)}))
    for name, data, transforms in [
        ("files", files, [DecodeVideo(2, 1, "center")]),
        (
            "clips",
            fl.open(frames, "frame_folder"),
            [ops.SampleFrames(2, 1, "center"), ops.DecodeImage()],
        ),
    ]:
        with pytest.raises(fl.ArgumentError, match="ReadFile"):
            fl.pack(data, tmp_path / name, format="parquet")
        fl.pack(data.map(ops.ReadFile()), tmp_path / name, format="parquet", shards=1)
        packed = fl.open(tmp_path / name).map(transforms)
        for index, key in enumerate(keys(packed)):
            expected = data.map(transforms)[keys(data).index(key)]["video"]
            np.testing.assert_array_equal(packed[index]["video"], expected)
