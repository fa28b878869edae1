import itertools
import json
import random
import subprocess

import pytest

import feedline as fl
from servers import PASSWORD
from shards import epoch_numbers, samples
from support import keys, wait_until

_numbers = itertools.count()
OURS = "FROM pg_stat_activity WHERE application_name = "


@pytest.fixture
def table(postgres):
    """4,000 rows of 2 kB, stored in no order, with gaps between their keys."""
    name = f"table{next(_numbers)}"
    rows = "SELECT n * n AS id, n, repeat(md5(n::text), 64) AS text FROM generate_series(0, 3999) n"
    postgres.run(
        f"CREATE TABLE {name} AS {rows} ORDER BY random(); ALTER TABLE {name} ADD PRIMARY KEY (id)"
    )
    return name


@pytest.mark.parametrize("key", ["id", None])
def test_types(postgres, key):
    query = """
        SELECT 1 AS id, true AS flag, 2::int2 AS small, 0.5::float4 AS half, 1.25::numeric AS exact,
            'é''' AS "the ""text"" ", '\\x00ff'::bytea AS blob, '{"a": [1, null]}'::jsonb AS doc,
            ARRAY[[1, 2], [3, 4]] AS matrix, ARRAY[1.5, NULL] AS gaps, ARRAY['a'] AS words,
            '{}'::int8[] AS none, DATE '1970-01-03' AS day, DATE 'infinity' AS never,
            TIMESTAMPTZ '1970-01-01 01:00:01+01' AS time, NULL::int AS missing,
            '00000000-0000-0000-0000-000000000001'::uuid AS uuid -- a comment
    """
    data = fl.from_sql(postgres.url.replace("postgresql:", "postgresql+psycopg:"), query, key)
    assert samples(data) == [
        {
            "id": 1,
            "flag": True,
            "small": 2,
            "half": 0.5,
            "exact": 1.25,
            'the "text" ': "é'",
            "blob": b"\0\xff",
        }
        | {
            "doc": {"a": [1, None]},
            "matrix": [[1, 2], [3, 4]],
            "gaps": [1.5, None],
            "words": ["a"],
            "none": [],
        }
        | {
            "day": 2,
            "time": 1_000_000,
            "missing": None,
            "never": 2**31 - 1,
            "uuid": "00000000-0000-0000-0000-000000000001",
        }
    ]
    assert (data.schema["half"], data.schema["missing"].nullable) == (
        fl.Field("array", "float32", ()),
        True,
    )


@pytest.mark.parametrize("key", ["id", "text", None])
def test_every_row_comes_once_as_it_was_when_opened(postgres, table, key):
    data = fl.from_sql(postgres.url, f"SELECT n, id, text || '''\\' AS text FROM {table};", key)
    postgres.run(f"DELETE FROM {table} WHERE n < 9; UPDATE {table} SET n = -1")
    postgres.run(f"INSERT INTO {table} VALUES (-1, -1, '')")
    seen = [
        n
        for rank in range(3)
        for n in epoch_numbers(data, 50, shuffle=True, rank=rank, world_size=3)
    ]
    assert sorted(seen) == list(range(4000))
    if key != "text":
        assert (data[3]["n"], data.key(3)) == (3, "9" if key else "query:3")


def test_ranges_are_read_side_by_side_within_memory_and_connections(postgres, table):
    url = f"{postgres.url}?application_name={table}"
    data = fl.from_sql(url, f"SELECT * FROM {table}", "id", connections=2)
    with fl.Loader(data, 50, memory="6MB", prefetch_next_epoch=False) as loader:
        assert [n for batch in loader for n in batch["n"].tolist()] == list(range(4000))
        io = loader.stats()["io"]
    assert io["loads"] == io["requests"] >= 8
    assert io["read_ahead_peak"] <= 6e6
    assert postgres.run(f"SELECT count(*) {OURS} '{table}'") == "3"
    del data, loader
    wait_until(lambda: postgres.run(f"SELECT count(*) {OURS} '{table}'") == "0")


def test_a_query_keeps_its_own_order(postgres, table):
    data = fl.from_sql(postgres.url, f"SELECT n FROM {table} ORDER BY id DESC LIMIT 3")
    assert epoch_numbers(data) == [3999, 3998, 3997]


def test_lost_connections(postgres, table):
    # A block that is fetched for the next epoch may stay with the dataset, and need no connection.
    once = {"batch_size": 500, "prefetch_next_epoch": False}
    data = fl.from_sql(f"{postgres.url}?application_name={table}", f"SELECT * FROM {table}", "id")
    assert epoch_numbers(data, **once) == list(range(4000))
    ours = f"SELECT pid {OURS} '{table}' ORDER BY backend_start"
    postgres.run(f"SELECT pg_terminate_backend(pid, 5000) FROM ({ours} OFFSET 1) readers")
    assert epoch_numbers(data, **once) == list(range(4000))
    postgres.run(f"SELECT pg_terminate_backend(pid, 5000) FROM ({ours}) everyone")
    with pytest.raises(
        fl.SampleError, match=r"the row with the key 0 of postgresql://.*snapshot was lost"
    ):
        epoch_numbers(data, on_error="replace")


def test_tls_is_verified_when_asked(postgres, tmp_path):
    def opened(settings, host="127.0.0.1"):
        url = postgres.url.replace("127.0.0.1", host)
        return fl.from_sql(
            f"{url}?{settings}", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
        )

    trusted = f"sslrootcert={postgres.certificate}"
    assert (
        opened("sslmode=require")[0] == opened(f"sslmode=verify-full&{trusted}")[0] == {"ssl": True}
    )
    assert len(opened(f"sslmode=verify-ca&{trusted}&hostaddr=127.0.0.1", "localhost")) == 1
    other = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=x",
        "-out",
        "x.crt",
        "-keyout",
        "x.key",
    ]
    subprocess.run(other, cwd=tmp_path, check=True, capture_output=True)
    for settings, host, problem in [
        (f"sslmode=verify-full&{trusted}&hostaddr=127.0.0.1", "localhost", "not valid for name"),
        (
            f"sslmode=verify-full&sslrootcert={tmp_path}/x.crt",
            "127.0.0.1",
            "invalid peer certificate",
        ),
        ("sslmode=disable", "127.0.0.1", "no encryption"),
    ]:
        with pytest.raises(fl.SourceError, match=problem):
            opened(settings, host)


@pytest.mark.parametrize(
    ("query", "key", "problem"),
    [
        ("SELECT * FROM nowhere", None, 'relation "nowhere" does not exist'),
        ("SELECT 1 AS a", "b", r'key must be one of the query.s columns, which are \["a"\]'),
        ("SELECT 1 AS a UNION ALL SELECT 1", "a", "two rows have the key 1"),
        ("SELECT NULL::int AS a", "a", "the key is null"),
        ("SELECT 1 AS a, 2 AS a", None, "different names"),
        ("SELECT random() AS a FROM generate_series(1, 500000)", "a", "gives other rows each time"),
    ],
)
def test_queries_that_cannot_be_read(postgres, query, key, problem):
    with pytest.raises(fl.Error, match=problem):
        fl.from_sql(postgres.url, query, key)[0]


def test_the_password_shows_nowhere(postgres, table, caplog):
    data = fl.from_sql(postgres.url, f"SELECT * FROM {table}", "id")
    loader = fl.Loader(data, 4)
    texts = [
        repr(data),
        loader.explain(),
        json.dumps([loader.state_dict(), loader.stats()]),
        *keys(data[:2]),
    ]
    wrong = postgres.url.replace(PASSWORD, f"{PASSWORD}x")
    for url in (wrong, f"{wrong}?nonsense=1", wrong.replace("postgresql", "mysql"), wrong.encode()):
        with pytest.raises(fl.Error) as error:
            fl.from_sql(url, "SELECT 1")
        texts.append(str(error.value))
    assert "password authentication failed" in texts[-4]
    assert [text for text in [*texts, caplog.text] if PASSWORD in text] == []


def test_rows_that_arrive_join_at_the_next_epoch_on_every_rank(postgres, table, tmp_path):
    def loader(rank):
        data = fl.from_sql(postgres.url, f"SELECT id, n FROM {table}", "id", watch=tmp_path)
        return fl.Loader(data, 500, shuffle=True, rank=rank, world_size=2)

    def epoch(loader):
        return [n for batch in loader for n in batch["n"][batch.valid].tolist()]

    ranks = [loader(0), loader(1)]
    keys = random.Random(0).sample(range(-999, 0), 4)
    for number in range(2):
        seen = []
        for rank in ranks:
            seen += epoch(rank)
            postgres.run(f"INSERT INTO {table} SELECT {keys.pop()}, count(*), '' FROM {table}")
        assert sorted(seen) == list(range(4000 + 2 * number))


def test_following_a_table_and_resuming_by_offset(postgres, table):
    def loader():
        query = f"SELECT id, n FROM {table} WHERE n >= 3996"
        return fl.Loader(fl.from_sql(postgres.url, query, "id", follow=True), 3)

    def add(first, last):
        postgres.run(
            f"INSERT INTO {table} SELECT n * n, n, '' FROM generate_series({first}, {last}) n"
        )

    batches = iter(first := loader())
    assert next(batches)["n"].tolist() == [3996, 3997, 3998]
    add(4000, 4002)
    assert next(batches)["n"].tolist() == [3999, 4000, 4001]
    state = first.state_dict()
    add(4003, 4004)
    (second := loader()).load_state_dict(state)
    batches = iter(second)
    assert next(batches)["n"].tolist() == [4002, 4003, 4004]
    postgres.run(f"INSERT INTO {table} VALUES (-5, 5000, ''), (99999999, 5001, '')")
    with pytest.raises(fl.SourceError, match="added below the highest key"):
        next(batches)
