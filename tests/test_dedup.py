"""Duplicates are found, and nothing else is."""

import html.parser
import io
import itertools
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import feedline as fl
from pack_support import all_files
from support import encode, keys, photograph, run, script, write_files


def document(rng, words=100):
    return [f"w{rng.randrange(50_000)}" for _ in range(words)]


def edited(rng, words, changes):
    places = set(rng.sample(range(len(words)), changes))
    return [f"x{rng.randrange(10**9)}" if at in places else word for at, word in enumerate(words)]


def jaccard(a, b):
    a, b = ({tuple(own[at : at + 5]) for at in range(len(own) - 4)} for own in (a, b))
    return len(a & b) / len(a | b)


def texts(documents):
    return fl.from_arrays({"text": [" ".join(own) for own in documents]})


def clusters(report):
    lines = [json.loads(line) for line in Path(report["clusters_file"]).read_text().splitlines()]
    assert (len(lines), sum(len(own["duplicates"]) for own in lines)) == (
        report["clusters"],
        report["duplicates"],
    )
    return [[own.get("kept", own.get("against")), *own["duplicates"]] for own in lines]


def groups(report):
    return [[own["index"] for own in cluster] for cluster in clusters(report)]


def test_planted_pairs_are_found_and_unlike_ones_left(tmp_path):
    rng = random.Random(0)
    documents = []
    for _ in range(3000):
        first = document(rng, rng.choice([30, 100, 100, 300, 1500]))
        changes = round(len(first) * rng.choice([0, 0.01, 0.01, 0.01, 0.04, 0.08, 0.1]))
        documents += [first, edited(rng, first, changes)]
    found = clusters(fl.dedup(texts(documents), tmp_path))
    merged = {own[1]["index"] // 2: own[1]["similarity"] for own in found}
    assert all(
        [own["index"] for own in cluster] == [cluster[0]["index"], cluster[0]["index"] | 1]
        for cluster in found
    )
    true = [jaccard(*documents[2 * at : 2 * at + 2]) for at in range(3000)]
    near = [at in merged for at in range(3000) if 0.9 <= true[at] < 1]
    minimum = min(true[at] for at in merged)
    print(f"{sum(near)} of {len(near)} were found; the least alike has {minimum:.3f}")
    assert sum(near) >= 0.98 * len(near) > 900
    assert sum(own < 0.5 for own in true) > 500
    assert minimum > 0.7
    for at, similarity in merged.items():
        assert similarity == pytest.approx(
            true[at], abs=1e-4 if len(documents[2 * at]) <= 256 else 0.08
        )


def test_a_chain_of_small_edits_is_not_one_cluster(tmp_path):
    rng = random.Random(1)
    documents = [document(rng, 200)]
    for _ in range(100):
        documents.append(edited(rng, documents[-1], 1))
    found = groups(fl.dedup(texts(documents * 2), tmp_path))
    for kept, *others in found:
        assert min(jaccard(documents[kept], documents[other % 101]) for other in others) >= 0.8
        assert (
            min(
                jaccard(documents[a % 101], documents[b % 101])
                for a, b in itertools.product(others, others)
            )
            > 0.5
        )
    assert {at for own in found for at in own[1:]} >= set(range(101, 202))


def test_the_threshold_sets_how_alike(tmp_path):
    rng = random.Random(2)
    firsts = [document(rng) for _ in range(100)]
    data = texts(firsts + [own[:80] + document(rng, 20) for own in firsts])
    counts = [fl.dedup(data, tmp_path, threshold=own)["duplicates"] for own in (0.5, 0.7, 1)]
    assert counts == [100, 0, 0]


def test_the_result_does_not_depend_on_memory_and_crowds_are_cheap(tmp_path):
    rng = random.Random(3)
    header = document(rng, 75)
    documents = [["the", "same"]] * 30_000 + [header + document(rng, 25) for _ in range(3000)]
    documents += documents[-50:] + [document(rng, 6) for _ in range(57_000)]
    data = texts(documents)
    ample, tight = (fl.dedup(data, tmp_path / own, memory=own) for own in ("4GB", "70MB"))
    assert (
        groups(ample)
        == groups(tight)
        == [list(range(30_000)), *([n, n + 50] for n in range(32_950, 33_000))]
    )
    with pytest.raises(fl.ArgumentError, match=r"memory must be at least 66\.\d MB"):
        fl.dedup(data, tmp_path / "none", memory="10MB")


def test_exact_compares_the_content_or_else_all_fields(tmp_path):
    rows = {"text": ["a b", "A b", "a b", None, None, "", ""], "id": np.arange(7)}
    data = fl.from_arrays(rows)
    assert groups(fl.dedup(data, tmp_path, method="exact", field="text")) == [[0, 2], [5, 6]]
    assert groups(fl.dedup(data, tmp_path, method="text", field="text")) == [[0, 1, 2], [5, 6]]
    table = fl.from_arrays(
        {"city": ["x", "x", "x", "x"], "row": [[1, "a"], [1, "b"], [1, "a"], [1.0, "a"]]}
    )
    report = fl.dedup(table, tmp_path)
    assert (report["method"], report["field"], groups(report)) == ("exact", None, [[0, 2]])
    assert fl.dedup(table[:0], tmp_path)["samples"] == 0


def copies(data):
    image = Image.open(io.BytesIO(data)).convert("RGB")

    def scaled(factor, how):
        return image.resize((round(image.width * factor), round(image.height * factor)), how)

    yield encode(image, quality=30)
    yield encode(image, "WEBP", quality=60, method=0)
    yield encode(scaled(0.5, Image.BICUBIC), quality=75)
    yield encode(scaled(0.3, Image.LANCZOS), "PNG", compress_level=0)
    yield encode(scaled(1.3, Image.BILINEAR), quality=90)
    yield encode(image.resize((224, 224), Image.BILINEAR), quality=60)


def check_copies(originals, folder):
    images = originals + [copy for own in originals for copy in copies(own)]
    origin = [*range(len(originals)), *(n for n in range(len(originals)) for _ in range(6))]
    report = fl.dedup(fl.from_arrays({"image": images}), folder)
    assert all(len({origin[at] for at in own}) == 1 for own in groups(report))
    found = sum(len(own) - 1 for own in groups(report) if own[0] < len(originals))
    print(f"{found} of {6 * len(originals)} copies were found")
    assert found >= 0.98 * 6 * len(originals)


@pytest.mark.heavy
def test_copies_of_photographs_are_found(tmp_path, public_data):
    check_copies(
        [path.read_bytes() for path in sorted(public_data.glob("imagenet-200/*/*"))], tmp_path
    )


def test_copies_of_made_pictures_are_found(tmp_path):
    check_copies(
        [encode(photograph(60, 80, seed).resize((320, 240))) for seed in range(20)], tmp_path
    )


def test_plain_pictures_are_told_apart(tmp_path):
    rng = np.random.default_rng(0)
    flat = [
        np.full((40, 40, 3), colour, np.uint8) for colour in (0, 255, 128, (255, 0, 0), (0, 130, 0))
    ]
    stripes = [np.tile(rng.integers(0, 256, (1, 40, 1), np.uint8), (40, 1, 3)) for _ in range(50)]
    dots = [
        np.pad(np.zeros((4, 4, 3), np.uint8), ((n, 36 - n), (9, 27), (0, 0)), constant_values=255)
        for n in range(0, 36, 5)
    ]
    data = fl.from_arrays({"image": np.stack([*flat, *stripes, *dots, flat[3], stripes[0]])})
    assert groups(fl.dedup(data, tmp_path)) == [[3, 63], [5, 64]]


@pytest.mark.parametrize(
    ("pair", "are_copies"),
    [
        (("a + b", "a - b"), False),
        (("What is 12 * 3?", "What is 12 / 3?"), False),
        (("if (a != b) return -1;", "if (a = b) return -1;"), False),
        (("(a + b) * c", "a + (b * c)"), False),
        (("x ≠ y", "x = y"), False),
        (("2² = 4", "22 = 4"), False),
        (("It costs $5", "It costs €5"), False),
        (("1.500", "1,500"), False),
        (("5! = x", "5 = x"), False),
        (("f'(x)", "f(x)"), False),
        (("má", "mà"), False),
        (("a+b", "A  +  B"), True),
        (("a \u2212 b", "a - b"), True),
        (("má", "ma\u0301"), True),
        (("He said: \u201cdon\u2019t go, now!\u201d", "he said 'don't go now'..."), True),
    ],
)
def test_symbols_and_accents_count_and_presentation_does_not(tmp_path, pair, are_copies):
    assert fl.dedup(fl.from_arrays({"text": list(pair)}), tmp_path)["duplicates"] == are_copies


def test_pictures_that_differ_only_in_colour_are_told_apart(tmp_path):
    grey = np.asarray(photograph(60, 80).convert("L"))[..., None] // 2 + 64
    tints = [(0, 0, 0), (50, -25, 0), (-18, 0, 47), (0, 0, 0)]
    images = np.stack([(grey + np.array(tint)).astype("u1") for tint in tints])
    assert groups(fl.dedup(fl.from_arrays({"image": images}), tmp_path)) == [[0, 3]]


def test_against_finds_only_what_leaked(tmp_path):
    rng = random.Random(4)
    test = [document(rng) for _ in range(50)]
    train = [document(rng) for _ in range(200)]
    train += [train[0], edited(rng, test[7], 1), *[test[9]] * 6]
    report = fl.dedup(texts(train), tmp_path, against=texts([*test, test[9]]))
    assert groups(report) == [[7, 201], [9, *range(202, 208)]]
    assert (report["against"], len(texts(train).select(report["selection"]))) == (51, 201)
    with pytest.raises(fl.ArgumentError, match=r"the other dataset has .body: text"):
        fl.dedup(texts(train), tmp_path, field="text", against=texts(test).rename({"text": "body"}))
    renamed = fl.dedup(texts(train), tmp_path, against=texts(test).rename({"text": "body"}))
    assert renamed["duplicates"] == 7
    rows = {"a": [1, 2], "b": [3, 4]}
    for other in (rows | {"split": ["x", "y"]}, rows | {"b": ["3", "4"]}):
        with pytest.raises(fl.ArgumentError, match="cannot match"):
            fl.dedup(fl.from_arrays(rows), tmp_path, against=fl.from_arrays(other))


def test_against_sees_each_of_many_alike_test_samples(tmp_path):
    rng = random.Random(5)
    bases = [document(rng, 200) for _ in range(200)]
    test = [edited(rng, own, 2) for own in bases for _ in range(8)]
    train = [edited(rng, own, 2) for own in test[7::8]]
    assert fl.dedup(texts(train), tmp_path, against=texts(test))["duplicates"] == 200


def test_many_short_texts_do_not_collide(tmp_path):
    data = fl.from_arrays({"text": [f"item number {n}" for n in range(300_000)]})
    assert fl.dedup(data, tmp_path)["duplicates"] == 0


def test_products_on_a_plain_ground_are_told_apart(tmp_path, fashion_mnist):
    data = fl.open(fashion_mnist / "t10k-images-idx3-ubyte.gz")
    found = groups(fl.dedup(data, tmp_path))
    assert len(found) < 20
    assert all(len({int(data[at]["label"]) for at in own}) == 1 for own in found)


def test_what_decodes_flat_must_be_the_same_file(tmp_path):
    rng = np.random.default_rng(0)
    icons = [
        np.dstack([np.zeros((20, 20, 3), "u1"), rng.integers(0, 256, (20, 20), "u1")])
        for _ in range(3)
    ]
    arrays = [
        *icons,
        *rng.integers(0, 3, (3, 20, 20), "u1"),
        *rng.integers(0, 700, (3, 20, 20), "u2"),
    ]
    files = [encode(Image.fromarray(own), "PNG") for own in [*arrays, icons[1]]]
    pq.write_table(pa.table({"png": [None, *files, None]}), tmp_path / "a.parquet")
    report = fl.dedup(tmp_path / "a.parquet", tmp_path / "out")
    assert (report["method"], groups(report)) == ("image", [[2, 10]])


def test_a_caption_is_never_taken_for_the_content(tmp_path):
    files = [encode(photograph(40, 40, n % 4)) for n in range(6)]
    data = fl.from_arrays({"jpg": files, "txt": ["a photo"] * 6})
    assert groups(fl.dedup(data, tmp_path)) == [[0, 4], [1, 5]]
    late = data.map(lambda sample: sample if sample["jpg"] != files[0] else 1 / 0)
    assert groups(fl.dedup(late, tmp_path, skip_bad=True)) == [[1, 5]]
    for more in (
        {"mask": files, "jpg": files},
        {"wav": [b"sound"] * 6},
        {"x": np.ones((6, 3, 9, 9))},
    ):
        with pytest.raises(fl.ArgumentError, match="name it with field"):
            fl.dedup(fl.from_arrays(more | {"txt": ["a photo"] * 6}), tmp_path)
    with pytest.raises(fl.ArgumentError, match="RandomResizedCrop is random"):
        fl.dedup(data.map(fl.ops.DecodeImage(), fl.ops.RandomResizedCrop(8)), tmp_path)


def test_a_selection_is_refused_once_rows_have_changed_places(tmp_path):
    lines = [f"line {n % 50}\n" for n in range(100)]
    (path := tmp_path / "a.txt").write_text("".join(lines))
    selection = fl.dedup(path, tmp_path / "out")["selection"]
    assert len(fl.open(path).map(lambda _: {"other": 1}).select(selection)) == 50
    path.write_text("".join(sorted(lines)))
    with pytest.raises(fl.ArgumentError, match='has another "text" now'):
        fl.open(path).select(selection)


def test_the_selection_serves_select_and_pack_and_the_source_stays(tmp_path, photos):
    files = {str(path.relative_to(photos)): path.read_bytes() for path in photos.glob("*/*")}
    source = write_files(
        tmp_path / "data", files | {"owl/again.jpg": files["cat/03.jpg"], "owl/bad.jpg": b"no"}
    )
    before = all_files(source)
    with pytest.raises(fl.SampleError, match=r"bad\.jpg"):
        fl.dedup(source, tmp_path / "out")
    report = fl.dedup(source, tmp_path / "out", skip_bad=True)
    assert [[own["key"] for own in cluster] for cluster in clusters(report)] == [
        ["cat/03.jpg", "owl/again.jpg"]
    ]
    assert (report["skipped"], all_files(source)) == (1, before)
    assert sorted(os.listdir(tmp_path / "out")) == [
        "clusters.jsonl",
        "report.html",
        "selection.json",
    ]
    assert Path(report["page"]).read_text().count("data:image/png") == 2
    kept = sorted([*files, "owl/bad.jpg"])
    assert keys(fl.open(source).select(report["selection"])) == kept
    fl.pack(source, tmp_path / "packed", select=tmp_path / "out")
    assert keys(fl.open(tmp_path / "packed")) == kept
    (source / "cat/00.jpg").rename(source / "cat/99.jpg")
    with pytest.raises(fl.ArgumentError, match="selection is of other data"):
        fl.open(source).select(report["selection"])
    with pytest.raises(fl.SourceError, match="is not a selection"):
        fl.open(source).select(report["page"])
    for out, message in [
        (source / "out", "within the source"),
        (tmp_path / "packed", "holds other data"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.dedup(source, out)


def test_text_from_the_data_is_escaped_in_the_page(tmp_path):
    attack = "</pre><script>alert(1)</script><img src=x onerror='a\"'> &amp;"
    name = "<b onclick='x'>"
    line = json.dumps({name: attack}) + "\n"
    source = write_files(tmp_path / "<i>", {"<svg onload=x>.jsonl": 2 * line.encode()})

    class Page(html.parser.HTMLParser):
        def handle_starttag(self, tag, attributes):
            seen.update([tag, *dict(attributes)])

        def handle_data(self, data):
            shown.append(data)

    seen = set()
    shown = []
    Page().feed(Path(fl.dedup(source, tmp_path / "out")["page"]).read_text())
    assert not seen & {"script", "img", "svg", "i", "onclick", "onerror", "onload"}
    assert shown.count(attack) == 2
    assert "<svg onload=x>.jsonl:1" in shown


def test_wrong_arguments_are_refused(tmp_path):
    data = fl.from_arrays({"a": ["x"], "b": ["y"], "n": [1]})
    for options, message in [
        ({"method": "fuzzy"}, "exact, text or image"),
        ({"method": "text"}, "name it with field"),
        ({"field": "c"}, 'no field "c"'),
        ({"field": "n", "method": "text"}, "must be text"),
        ({"field": "a", "method": "image"}, "bytes of an image"),
        ({"field": "a", "threshold": 0.1}, "from 0.3 to 1"),
        ({"field": "a", "distance": 3}, "only for the method image"),
        ({"scratch": "s3://bucket"}, "local folder"),
    ]:
        with pytest.raises(fl.ArgumentError, match=message):
            fl.dedup(data, tmp_path, **options)


def test_from_s3_to_s3(tmp_path, s3):
    write_files(tmp_path, {"a.txt": b"one two\nthree\nOne, two!\n"})
    url = s3.upload(tmp_path, "lines")
    options = {"storage_options": s3.options()}
    report = fl.dedup(url, "s3://data/found", **options)
    assert [
        own["text"] for own in fl.open(url, **options).select(report["selection"], **options)
    ] == ["one two", "three"]


DYING = """
import signal
def visit(sample):
    os.write(1, b".")
    if sample["text"].startswith(os.environ["FATAL"]):
        os.kill(int(os.environ["JOB"]), signal.SIGKILL)
        time.sleep(60)
    return sample
os.environ["JOB"] = str(os.getpid())
data = fl.open(sys.argv[1]).map(fl.pure(visit, version=1))
if sys.argv[2] == "dedup":
    print(fl.dedup(data, sys.argv[3])["duplicates"])
else:
    print(data.statistics().samples)
"""


@pytest.mark.parametrize("job", ["dedup", "statistics"])
def test_a_killed_job_goes_on_where_it_was(tmp_path, job):
    lines = [f"{n % 990} {'x' * 20_000}\n" for n in range(1000)]
    source = write_files(tmp_path, {"a.txt": "".join(lines).encode()}) / "a.txt"
    command = [*script(DYING), source, job, tmp_path / "out"]
    run(command, -9, env=os.environ | {"FATAL": "900 "})
    output = run(command, env=os.environ | {"FATAL": "none"}).stdout
    assert output.strip(".\n") == {"dedup": "10", "statistics": "1000"}[job]
    assert 0 < output.count(".") < 400
