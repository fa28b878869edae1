"""Files that a decoder would read wrongly or in part, without a word."""

import datetime

import nibabel
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feedline as fl
from feedline import ops
from feedline.video import DecodeVideo
from media_support import video_file
from support import write_files


@pytest.mark.parametrize("year", [1, 1677, 2263, 9999])
def test_an_int96_timestamp_never_wraps_around(tmp_path, year):
    def written(*years, store_schema=False):
        times = pa.array([y and datetime.datetime(y, 1, 1) for y in years], pa.timestamp("us"))
        table = pa.table({"time": times, "n": range(len(years))})
        options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
        pq.write_table(table, tmp_path / "a.parquet", **options)
        return tmp_path / "a.parquet"

    path = written(1678, None, 2262)
    expected = pq.read_table(path)["time"].cast(pa.int64()).to_pylist()
    assert [sample["time"] for sample in fl.open(path)] == expected
    with pytest.raises(fl.SampleError, match="outside the years 1677 to 2262"):
        fl.open(written(2000, year))[1]
    assert fl.open(path, columns=["n"])[1] == {"n": 1}
    microseconds = np.datetime64(f"{year:04}", "us").astype(np.int64)
    assert fl.open(written(year, store_schema=True))[0]["time"] == microseconds


@pytest.mark.parametrize(("extension", "codec"), [("avi", "mpeg4"), ("asf", "wmv2")])
def test_an_avi_or_wmv_file_that_is_cut_short_is_a_bad_sample(extension, codec):
    file = video_file(300, extension, codec)
    end = len(file) * 3 // 4
    # A cut between two of AVI's frames leaves no damaged one.
    end = file.rindex(b"00dc", 0, end) if extension == "avi" else end
    data = fl.from_arrays({"video": [file, file[:end]]}).map(DecodeVideo(2))
    assert len(data[0]["video"]) == 2
    with pytest.raises(fl.SampleError, match="cut short"):
        data[1]


def test_a_playlist_that_poses_as_a_video_reads_no_other_file(tmp_path):
    playlist = b"ffconcat version 1.0\nfile private.mp4\n"
    write_files(tmp_path, {"a.mp4": playlist, "private.mp4": video_file(9)})
    data = fl.open(tmp_path).map(DecodeVideo(2))
    assert len(data[1]["video"]) == 2
    with pytest.raises(fl.SampleError, match=r"DecodeVideo failed on .*a\.mp4"):
        data[0]


@pytest.mark.parametrize("op", [ops.ChannelsFirst(), ops.RandomVolumeCrop((2, 2, 2))])
def test_a_callable_does_not_turn_a_nifti_file_s_channels_into_an_axis(tmp_path, op):
    nibabel.Nifti1Image(np.zeros((4, 5, 6, 3), np.float32), np.eye(4)).to_filename(
        tmp_path / "a.nii"
    )
    with pytest.raises(fl.ArgumentError, match="before any callable"):
        fl.open(tmp_path).map(dict, op)
    assert fl.open(tmp_path).map(ops.ChannelsFirst(), dict, op)[0]["image"].shape[0] == 3
