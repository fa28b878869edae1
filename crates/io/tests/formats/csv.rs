//! CSV and TSV: dialects, headers, quotes and column types.

use feedline_core::DType;
use feedline_io::{CsvHeader, Format, OpenOptions};
use serde_json::{Value as Json, json};

use crate::support::*;

fn header(header: CsvHeader) -> OpenOptions {
    options(|it| it.csv.header = Some(header))
}

fn delimiter(delimiter: &str) -> OpenOptions {
    options(|it| it.csv.delimiter = Some(delimiter.into()))
}

fn typed(column: &str, name: &str) -> OpenOptions {
    options(|it| it.csv.types = Some(vec![(column.into(), name.into())]))
}

fn unquoted() -> OpenOptions {
    options(|it| it.csv.quote = Some(String::new()))
}

#[test]
fn every_dialect_gives_the_same_rows() {
    let clean = "id,name,price,count\n007,Zoë,1.5,3\n012,“Ann” €,2,\n100,Bo,1234.25,-4\n";
    let european = clean.replace(',', ";").replace('.', ",");
    let expected = json!([
        {"id": "007", "name": "Zoë", "price": 1.5, "count": 3},
        {"id": "012", "name": "“Ann” €", "price": 2.0, "count": null},
        {"id": "100", "name": "Bo", "price": 1234.25, "count": -4},
    ]);
    let tabs = format!("\u{feff}{}", clean.replace(',', "\t"));
    let cases: [(&str, Vec<u8>); _] = [
        ("clean", clean.into()),
        ("BOM", encode(clean, "utf-8-sig")),
        ("CRLF", clean.replace('\n', "\r\n").into()),
        ("CR", clean.replace('\n', "\r").into()),
        ("no last line break", clean.trim().into()),
        ("UTF-16", encode(&clean.replace('\n', "\r\n"), "utf-16")),
        ("UTF-16 tabs, big-endian", encode(&tabs, "utf-16-be")),
        ("decimal commas", european.clone().into()),
        ("thousands", european.replace("1234", "1.234").into()),
        ("quoted thousands", clean.replace("1234.25", "\"1,234.25\"").into()),
        ("sep=", format!("sep=;\n{european}").into()),
        ("blank rows", format!("\n{}", clean.replace('\n', "\n\n,,,\n \n")).into()),
        ("title", format!("Prices, 2024\nBy Zoë\n\n{clean}").into()),
        ("title without a gap", format!("Prices\n{european}").into()),
        ("padded title", format!("Prices,,,\nMade:,today,,\n,,,\n{clean}").into()),
        ("comments", format!("# one, two, three, four\n{clean}").into()),
        ("trailing delimiters", clean.replace('\n', ",\n").into()),
        ("spaces", clean.replace(',', ", ").into()),
        ("header twice", clean.replace("\n100", "\nid,name,price,count\n100").into()),
        ("gzip under a plain name", gzip(encode(&european, "utf-16"))),
    ];
    for (case, contents) in cases {
        let data = open("a.csv", contents).expect(case);
        assert_eq!(data.rows(), expected, "{case}");
        let dtypes: Vec<_> = data.names().iter().map(|name| data.field(name).dtype).collect();
        assert_eq!(dtypes, [None, None, Some(DType::F64), Some(DType::I64)], "{case}");
        assert_eq!(data.keys(), ["a.csv:0", "a.csv:1", "a.csv:2"], "{case}");
    }
}

#[test]
fn a_late_float_makes_the_column_float_in_every_shard() {
    for (kind, head, line) in [("csv", "x\n", "#"), ("jsonl", "", r#"{"x": #}"#)] {
        let file = |numbers: &[String]| {
            let lines: Vec<_> = numbers.iter().map(|number| line.replace('#', number)).collect();
            format!("{head}{}", lines.join("\n"))
        };
        let mut numbers: Vec<_> = (0..200_000).map(|n| n.to_string()).collect();
        numbers.push("0.5".into());
        let folder = Folder::new();
        folder.write(format!("a.{kind}"), file(&strings(&["1", "2"])));
        folder.write(format!("b.{kind}"), file(&numbers));
        let data = folder.open("").unwrap();
        assert_eq!(data.field("x").dtype, Some(DType::F64));
        for (row, x) in [(0, 1.0), (5, 3.0), (data.source.rows() - 1, 0.5)] {
            assert_eq!(data.row(row), json!({"x": x}), "{kind}");
        }
    }
}

#[test]
fn an_ambiguity_names_the_option_that_resolves_it() {
    let comma = options(|it| it.csv.decimal = Some(",".into()));
    let no_header = header(CsvHeader::Present(false));
    let has_header = header(CsvHeader::Present(true));
    let names = header(CsvHeader::Names(strings(&["path", "label"])));
    let mut skipping = no_header.clone();
    skipping.csv.skip_rows = Some(1);
    let cases = [
        (
            "a;b\n1;1,234\n",
            r#""b" is ambiguous: line 2 has "1,234".*decimal="#,
            &comma,
            json!([1, 1.234]),
        ),
        ("a;b\n1;1.234\n", r#"line 2 has "1.234".*decimal="#, &comma, json!([1, 1234])),
        ("a,b\n1,\"1,2\"\n", r#"line 2 has "1,2".*types="#, &typed("b", "text"), json!([1, "1,2"])),
        (
            "x.jpg,3\ny.jpg,4\n",
            "line 1 could be a header or data.*header=",
            &no_header,
            json!(["x.jpg", 3]),
        ),
        ("x.jpg,3\ny.jpg,4\n", "header=", &names, json!(["x.jpg", 3])),
        ("x.jpg,NA\ny.jpg,1\n", "could be a header", &no_header, json!(["x.jpg", null])),
        ("text\na|b\nc|d\n", "not clear where.*delimiter=", &delimiter(","), json!(["a|b"])),
        (
            "a\tb\n\"Hi\t1\nit is 5\" long\t2\n",
            "after its closing quote",
            &unquoted(),
            json!(["\"Hi", 1]),
        ),
        ("name,2020\nx,4\n", "header=", &has_header, json!(["x", 4])),
        (
            "a,b\nx,y,1\nz,w,2\n",
            "not clear where the table starts.*skip_rows=",
            &skipping,
            json!(["x", "y", 1]),
        ),
        (
            "a\tb\n1\t\"x\n2\ty\n",
            "line 2: a quote opens and is never closed.*quote=",
            &unquoted(),
            json!([1, "\"x"]),
        ),
    ];
    for (text, problem, options, expected) in cases {
        assert_refused(open("a.csv", text), &format!(r"a\.csv: .*{problem}"));
        let row = open_with("a.csv", text, options).unwrap().row(0);
        let cells: Json = row.as_object().unwrap().values().cloned().collect();
        assert_eq!(cells, expected, "{text:?}");
    }
}

#[test]
fn unnamed_repeated_and_mixed_columns() {
    let text = ",id,id,ip,n\n0,123456789012345678901,NA,10.100.100.100,1\n\
                1,2,3,10.100.100.101,2\n2,3,4,1.100.100.102,many\n";
    let data = open("a.csv", text).unwrap();
    let expected = json!({
        "Unnamed: 0": 0, "id": "123456789012345678901", "id.1": null,
        "ip": "10.100.100.100", "n": "1",
    });
    assert_eq!(data.row(0), expected);
    data.assert_warns(r#""n" is mostly numbers, but is read as text since line 4"#);

    let mut options = typed("n", "int64");
    options.columns = Some(strings(&["n"]));
    let data = open_with("a.csv", text, &options).unwrap();
    assert_eq!(data.row(1), json!({"n": 2}));
    data.assert_bad_row(2, r#"line 4 of .*"many" is not int64"#);
}

#[test]
fn the_index_and_missing_values_of_pandas() {
    let indexed = open("a.csv", ",0,1\n0,0.5,1.5\n").unwrap();
    assert_eq!(indexed.row(0), json!({"Unnamed: 0": 0, "0": 0.5, "1": 1.5}));
    let missing = open("a.csv", "score\n1.0\n\"\"\n3.0\n").unwrap();
    assert_eq!(missing.column("score"), json!([1.0, null, 3.0]));
    let totals = open("a.csv", "a,b\nx,1\n,\ny,2\nTotal,3\n").unwrap();
    assert_eq!(totals.source.rows(), 3);
    totals.assert_warns("1 rows of empty cells were skipped");
    totals.assert_warns("line 5 looks like a row of totals");
}

#[test]
fn an_unreadable_table_is_named() {
    let compressed = gzip("{\"a\": 1}\n".repeat(99));
    let cases: [(&str, &[u8], &str); _] = [
        ("a.csv", b"a,b,c\n1,2,3\n4,5,6\n7,8", "truncated, in the middle of line 4"),
        ("a.jsonl", b"{\"a\": 1}\n{\"a\":", "truncated, in the middle of line 2"),
        ("a.jsonl.gz", &compressed[..compressed.len() - 9], "truncated"),
        ("a.json", b"[1, 2]", "array of scalars"),
        ("a.csv", &[&b"a,b"[..], &[0; 99]].concat(), "not text"),
        ("a.csv", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "git lfs pull"),
        ("a.txt.xz", b"\xfd7zXZ\0\0", "compressed with xz"),
    ];
    for (name, contents, problem) in cases {
        let options = options(|it| it.format = name.ends_with("xz").then_some(Format::Text));
        assert_refused(open_with(name, contents, &options), &format!("{name}: .*{problem}"));
    }
}

#[test]
fn a_sentence_is_not_taken_for_a_header() {
    for text in [
        "I am here.\tJe suis là.\nWho is it?\tQui est-ce ?\n",
        "i did not feel humiliated\tsad\ni am ever feeling nostalgic\tlove\n",
    ] {
        assert_refused(open("a.tsv", text), "a sentence.*header=");
    }
}

#[test]
fn a_name_above_numbers_is_a_header() {
    let data = open("a.csv", "word,count\nthe,9\nword,2\n").unwrap();
    assert_eq!(data.rows(), json!([{"word": "the", "count": 9}, {"word": "word", "count": 2}]));
}

#[test]
fn only_the_header_ends_in_a_delimiter() {
    let data = open("a.csv", "\"id\",\"kind\",\n8,M\n9,B\n").unwrap();
    assert_eq!(data.rows(), json!([{"id": 8, "kind": "M"}, {"id": 9, "kind": "B"}]));
}

#[test]
fn commas_do_not_outweigh_a_delimiter_that_fits_as_well() {
    let text = "Name;Preis, netto\nA;1,5\nB;2,5\n";
    assert_refused(open("a.csv", text), "split its rows evenly; pass delimiter=");
    let data = open_with("a.csv", text, &delimiter(";")).unwrap();
    assert_eq!(data.row(1), json!({"Name": "B", "Preis, netto": 2.5}));
}

#[test]
fn quotes_that_would_be_lost_are_refused() {
    for text in [
        "text\tn\n\"Quoted.\"\t1\nHe said \"no\".\t2\n",
        "text\tn\n\"a\" \"b\"\t1\n",
        "text\n\"One\ntwo\nthree\"\nfour\n",
        "n,text\n1,\"a\nb\"\n2,\"c\nd\"\n3,\"stray\n4,e\n5,inches\"\n",
        "id|text\nLJ1|\"Printing, in the\nLJ2|only \"sense, with\n",
    ] {
        assert_refused(open("a.tsv", text), "quote=");
    }
}

#[test]
fn quotes_that_are_tokens() {
    for between in 0..4 {
        let tokens = [vec!["He", "said", "\""], vec!["word"; between], vec!["\"", "."]].concat();
        let text = format!("token\ttag\n{}\tO\n", tokens.join("\tO\n"));
        assert_refused(open("a.tsv", &text), "quote=");
        assert_eq!(open_with("a.tsv", &text, &unquoted()).unwrap().column("token"), json!(tokens));
    }
}

#[test]
fn a_large_integer_among_floats_requires_a_type() {
    let large = (1u64 << 53) + 1;
    let folder = Folder::new();
    folder.write("one/a.csv", format!("x\n0.5\n{large}\n"));
    folder.write("two/0.csv", "x\n0.5\n");
    folder.write("two/a.csv", format!("x\n{large}\n"));
    for name in ["one", "two"] {
        assert_refused(
            folder.open(name),
            &format!(r#"a\.csv: .*"x".*line [0-9] .*{large}.*types="#),
        );
        let column = |dtype| folder.open_with(name, &typed("x", dtype)).unwrap().column("x");
        assert_eq!(column("text"), json!(["0.5", large.to_string()]));
        assert_eq!(column("float64"), json!([0.5, large as f64]));
    }
}
