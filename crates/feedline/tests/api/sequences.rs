//! Packing, padding and buckets, without Python.

use feedline::{
    Buckets, Budget, DType, Loader, LoaderOptions, OpenOptions, Pad, SequenceMethod,
    SequenceOptions,
};

#[test]
fn windows_of_a_token_file_are_batched_by_a_budget_and_packed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("train.bin");
    std::fs::write(&path, (1..=25u16).flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
    let mut options = OpenOptions::default();
    options.window = Some(4);
    options.dtype = Some(DType::U16);
    options.columns = Some(vec!["input_ids".into()]);
    let windows = feedline::open_all(&[path], &options).unwrap();
    let ids_of = |batch: feedline::Result<feedline::Batch>| {
        batch.unwrap().array("input_ids").unwrap().as_slice::<i64>().unwrap().to_vec()
    };

    let mut options = LoaderOptions::new(100);
    let mut buckets = Buckets::new(Budget::Tokens(12));
    buckets.lengths = Some([4.0; 6].into());
    options.buckets = Some(buckets);
    options.collate = Some(Pad::default());
    let batches: Vec<_> = Loader::new(&windows, &options).unwrap().iter().map(ids_of).collect();
    assert_eq!(batches, [(1..=12).collect::<Vec<_>>(), (13..=24).collect()]);

    let mut options = SequenceOptions::default();
    options.method = SequenceMethod::BestFit;
    assert!(windows.pack_sequences(9, &options).unwrap_err().to_string().contains("shift_labels"));
    options.shift_labels = Some(true);
    let rows = windows.pack_sequences(9, &options).unwrap();
    let first = Loader::new(&rows, &LoaderOptions::new(1)).unwrap().iter().map(ids_of).next();
    assert_eq!((rows.len(), first), (3, Some(vec![1, 2, 3, 4, 5, 6, 7, 8, 0])));
}
