use std::sync::Arc;
use std::thread;
use std::time::Duration;

use feedline::{
    Array, DType, Dataset, Fault, Field, Loader, LoaderOptions, OnError, Schema, Summary, Value,
};
use feedline_core::{Capabilities, FileBacked, Fingerprint, Scratch, Source};

const ROWS: u64 = 100;
const HUNG: u64 = 40;

/// Opening one of its files never ends, as on a network folder whose server is gone.
struct Folder(Schema, Summary);

fn open(row: u64) {
    if row == HUNG {
        thread::sleep(Duration::MAX);
    }
}

impl Source for Folder {
    fn rows(&self) -> u64 {
        ROWS
    }

    fn schema(&self) -> &Schema {
        &self.0
    }

    fn key(&self, row: u64) -> String {
        row.to_string()
    }

    fn location(&self, row: u64) -> String {
        self.key(row)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        open(row);
        values.push(Value::Array(Array::from_vec(vec![row as i64], &[]).unwrap()));
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        Fingerprint::default()
    }

    fn summary(&self) -> &Summary {
        &self.1
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities { files: Some(self), ..Capabilities::default() }
    }
}

impl FileBacked for Folder {
    fn supports_readahead(&self) -> bool {
        true
    }

    fn readahead(&self, row: u64) -> bool {
        open(row);
        true
    }
}

#[test]
fn a_readahead_that_hangs_costs_no_other_sample() {
    let schema = Schema::new(vec![Field::array("n", DType::I64, &[])]);
    let data = Dataset::from_source(Arc::new(Folder(schema, Summary::default()))).unwrap();
    let mut options = LoaderOptions::new(4);
    options.workers = Some(1);
    options.timeout = Some(Duration::from_secs(1));
    options.on_error = OnError::Replace;
    options.prefetch_next_epoch = false;
    let mut loader = Loader::new(&data, &options).unwrap();
    let valid = loader.iter().flat_map(|batch| batch.unwrap().valid);
    assert!(valid.eq((0..ROWS).map(|row| row != HUNG)));
}
