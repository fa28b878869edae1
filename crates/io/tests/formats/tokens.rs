//! Token files: raw, with llm.c's header, and Megatron's.

use feedline_core::DType;

use crate::support::*;

/// A file in llm.c's format with 65 uint16 tokens.
fn llmc(magic: i32) -> Vec<u8> {
    let mut file: Vec<u8> = [magic, 1, 65].into_iter().flat_map(i32::to_le_bytes).collect();
    file.resize(1024, 0);
    file.extend((1..=65u16).flat_map(|n| (n * 761).to_le_bytes()));
    file
}

#[test]
fn other_headers_are_named() {
    let options = options(|it| {
        it.window = Some(8);
        it.dtype = Some(DType::U16);
        it.shift_labels = Some(true);
    });
    let good = llmc(20240520);
    let cases: [(&[u8], &str); _] = [
        (&good[..good.len() - 2], "truncated: its header lists 65 uint16 tokens"),
        (&good.repeat(2), "data after its tokens"),
        (&llmc(20240522), "multiple-choice examples"),
        (&gzip(&good[1024..]), "gzip"),
        (b"version https://git-lfs.github.com/spec/v1\n\n", "Git LFS"),
    ];
    for (contents, problem) in cases {
        let opened = Folder::new().write("train.bin", contents).open_with("", &options);
        assert_refused(opened, &format!(r"train\.bin: .*{problem}"));
    }
}

#[test]
fn a_truncated_megatron_file_is_named() {
    // Version 1, uint16 tokens, and two documents of one sequence each.
    let mut index = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0\x08".to_vec();
    index.extend([2u64, 3].into_iter().flat_map(u64::to_le_bytes));
    index.extend([3i32, 1].into_iter().flat_map(i32::to_le_bytes));
    index.extend([0i64, 6, 0, 1, 2].into_iter().flat_map(i64::to_le_bytes));
    let folder = Folder::new();
    folder.write("books.idx", &index);
    folder.write("books.bin", [1, 0, 2, 0, 3, 0]);
    assert_refused(folder.open("books"), r"6 bytes, but its \.idx file lists 8");
    folder.write("books.idx", &index[..40]);
    assert_refused(folder.open("books"), "truncated");
}
