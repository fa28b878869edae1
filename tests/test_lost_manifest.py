"""A packed dataset does not fall back on older data when its latest manifest is lost."""

import shutil
import sys

import numpy as np
import pytest

import feedline as fl
from servers import google_options
from support import run

LATEST = "_feedline/revisions/000002.json"


def pack_twice(place, **options):
    data = fl.from_arrays({"x": np.arange(10)})
    fl.pack(data, place, **options)
    return fl.pack(data, place, append=True, key_prefix="b/", **options)


def test_a_lost_manifest_is_refused(tmp_path):
    main = tmp_path / "main"
    pack_twice(main)
    mirror = shutil.copytree(main, tmp_path / "mirror")
    (main / LATEST).unlink()
    with pytest.raises(fl.SourceError, match=r"000002.json is missing.*--repair.*revision=1"):
        fl.open(main)
    assert len(fl.open(main, revision=1)) == 10
    assert len(fl.open(main, mirrors=[mirror])) == 20


def test_a_lost_manifest_is_refused_in_a_bucket(tmp_path, web):
    pack_twice(tmp_path / "bucket/main")
    options = google_options(web)
    assert len(fl.open("gs://bucket/main", storage_options=options)) == 20
    (tmp_path / "bucket/main" / LATEST).unlink()
    with pytest.raises(fl.SourceError, match=r"000002.json is missing"):
        fl.open("gs://bucket/main", storage_options=options)


def test_a_job_that_has_not_committed_is_no_loss(tmp_path):
    pack_twice(tmp_path)
    (tmp_path / LATEST).unlink()
    (keys,) = tmp_path.glob("_feedline/index/keys-r0002-*")
    job = tmp_path / "_feedline/jobs" / (keys.stem.replace("keys", "job")[:-8] + "0" * 8)
    job.mkdir(parents=True)
    (job / "lock").touch()
    assert len(fl.open(tmp_path)) == 10


def test_a_damaged_manifest_names_the_fix(tmp_path):
    pack_twice(tmp_path)
    (tmp_path / LATEST).write_text("{")
    with pytest.raises(fl.SourceError, match=r"is damaged.*--repair --mirror.*revision=1"):
        fl.open(tmp_path)


def test_a_failed_repair_does_not_advise_itself(tmp_path):
    (tmp_path / pack_twice(tmp_path)["files"][0]).unlink()
    command = [sys.executable, "-m", "feedline", "verify", tmp_path]
    assert "--repair" in run(command, code=1).stdout
    assert "no parity or mirror covers" in run([*command, "--repair"], code=1).stdout


def test_gc_of_a_web_server_says_where_to_run_it(tmp_path, web):
    pack_twice(tmp_path / "main")
    with pytest.raises(fl.ArgumentError, match="run gc on the folder or the bucket"):
        fl.gc(f"{web.url}/main")
