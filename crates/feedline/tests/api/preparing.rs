use feedline::{
    Array, Column, DedupOptions, GcOptions, OpenOptions, PackOptions, ReshardOptions, Selection,
    ShardFormat, StatisticsOptions, VerifyOptions,
};

#[test]
fn a_dataset_is_deduplicated_packed_and_looked_after() -> feedline::Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let found = folder.path().join("found");
    let packed = folder.path().join("packed");
    let texts = Column::Text((0..100).map(|n| format!("Number {}!", n % 90)).collect());
    let numbers = Array::from_vec((0..100i64).collect(), &[100])?;
    let data = feedline::from_arrays([("text", texts), ("n", numbers.into())])?;

    let report = feedline::dedup(&data, &found, &DedupOptions::default())?;
    let selection = Selection::read(&report.selection, &Default::default())?;
    assert_eq!(selection.dropped(), Vec::from_iter(90..100));

    let mut options = PackOptions::default();
    options.format = Some(ShardFormat::Parquet);
    options.by = Some("range:n".parse()?);
    feedline::pack(&selection.apply(&data)?, &packed, &options)?;
    let mut options = ReshardOptions::default();
    options.shards = Some(3);
    assert_eq!(feedline::reshard(&packed, &options)?.after.count, 3);
    assert_eq!(feedline::gc(&packed, &GcOptions::default())?.removed, [1]);
    assert!(feedline::verify(&packed, &VerifyOptions::default())?.ok);

    let mut options = OpenOptions::default();
    options.condition = Some("n >= 80".into());
    let some = feedline::open_with(&packed, &options)?;
    assert_eq!((some.len(), some.find("85")?, some.find("5")?), (10, Some(5), None));
    let statistics = feedline::statistics(&some, &StatisticsOptions::default())?;
    assert_eq!(statistics.fields[1].mean, [Some(84.5)]);
    Ok(())
}
