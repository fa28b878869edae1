//! The limits on decompression.

use crate::support::*;

#[test]
fn bombs_and_endless_lines_are_refused_at_their_limits() {
    let generous = options(|it| it.max_expansion = Some(1_000_000));
    let line = "a".repeat(1 << 20) + "\n";
    let lines = zstd::bulk::compress(line.repeat(260).as_bytes(), 1).unwrap();
    assert_refused(open("a.txt.zst", &lines), r"a\.txt\.zst: .*limit of 500 times.*max_expansion");
    assert_eq!(open_with("a.txt.zst", &lines, &generous).unwrap().source.rows(), 260);

    let endless = zstd::bulk::compress(&vec![b'a'; 260 << 20], 1).unwrap();
    let opened = open_with("a.txt.zst", endless, &generous);
    assert_refused(opened, "line 1: a line is above the limit of 268");
}
