"""A named pipe, a socket or a device in place of a file is an error, and never a hang."""

import json
import os
import socket
import struct
import threading

import numpy as np
import pytest

import feedline as fl
from feedline import ops
from feedline.video import DecodeVideo
from support import encode, numbers, photograph, write_files


def refusal(action):
    """The message of what `action` raises. The time limit only turns a hang into a failure."""
    messages = []

    def attempt():
        with pytest.raises(fl.Error) as error:
            action()
        messages.append(str(error.value))

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(30)
    assert messages, "it hung, or raised nothing"
    return messages[0]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", ["a", "a.csv", "a.parquet", "a.nii.gz", "a-ubyte", "a.npy"])
def test_opening_a_pipe(name):
    os.mkfifo(name)
    assert "is a named pipe" in refusal(lambda: fl.open(name))


def test_opening_a_socket_or_a_device():
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("a.txt")
        assert "is a socket" in refusal(lambda: fl.open("a.txt"))
        read = fl.from_arrays({"path": ["a.txt", os.devnull]}).map(ops.ReadFile())
        assert "is a socket" in refusal(lambda: read[0])
    assert "is a device" in refusal(lambda: read[1])
    assert "is a device" in refusal(lambda: fl.open(os.devnull, "text"))


def test_a_pipe_among_shards_is_not_passed_over(tmp_path, caplog):
    write_files(tmp_path, {"set/0.txt": b"line\n"})
    os.mkfifo("set/control")
    assert len(fl.open("set")) == 1
    os.mkfifo("set/1.txt")
    for source in ("set", "set/*.txt"):
        assert "1.txt: it is a named pipe" in refusal(lambda source=source: fl.open(source))
    assert len(fl.open("set", skip_incomplete=True)) == len(fl.open("set", watch=True)) == 1


def test_a_pipe_that_a_row_names_is_a_bad_sample(tmp_path):
    images = [{"id": 0, "file_name": "file"}, {"id": 1, "file_name": "pipe"}]
    write_files(tmp_path, {"file": b"1", "a.coco.json": json.dumps({"images": images}).encode()})
    os.mkfifo("pipe")
    paths = fl.from_arrays({"video": ["file", "pipe"]})
    for data in (paths.map(ops.ReadFile()), fl.open("a.coco.json")):
        assert "is a named pipe" in refusal(lambda data=data: data[1])
        assert next(iter(fl.Loader(data, 2, on_error="replace"))).valid.tolist() == [True, False]
    assert "not a regular file" in refusal(lambda: paths.map(DecodeVideo(1))[1])


@pytest.mark.parametrize("name", ["a.jpg", "a.npy"])
def test_a_file_that_becomes_a_pipe(tmp_path, name):
    (tmp_path / "set").mkdir()
    if name == "a.jpg":
        write_files(tmp_path, {"set/a.jpg": encode(photograph(8, 8))})
    else:
        np.save("set/a.npy", np.zeros((2, 2, 2)))
    data = fl.open("set")
    os.unlink(f"set/{name}")
    os.mkfifo(f"set/{name}")
    assert "is a named pipe" in refusal(lambda: data[0])


def test_pipes_beside_the_data_and_in_options(tmp_path):
    images = struct.pack(">4B3I", 0, 0, 8, 3, 1, 1, 1) + b"\0"
    write_files(tmp_path, {"a.bin": bytes(8), "a-images-idx3-ubyte": images})
    for name in ("pipe", "a.idx", "a-labels-idx1-ubyte"):
        os.mkfifo(name)
    google = {"service_account": "pipe", "base_url": "http://127.0.0.1:9"}
    for action in [
        lambda: fl.open("a.bin", dtype="uint16", window=2, shift_labels=True),
        lambda: fl.open("a-images-idx3-ubyte"),
        lambda: fl.open("a-images-idx3-ubyte", labels="pipe"),
        lambda: numbers(2).select("pipe"),
        lambda: fl.from_arrays({"text": ["a"]}).map(ops.Tokenize("pipe")),
        lambda: fl.Loader(numbers(2), 1, replay="pipe"),
        lambda: fl.Loader(numbers(2), 1, record="pipe"),
        lambda: fl.open("gs://bucket/a.txt", storage_options=google),
        lambda: fl.from_sql(
            "postgresql://127.0.0.1:9?sslmode=verify-ca&sslrootcert=pipe", "SELECT"
        ),
    ]:
        assert "is a named pipe" in refusal(action)
