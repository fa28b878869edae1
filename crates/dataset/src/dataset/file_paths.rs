//! An audio folder as a table of paths, so that an op can read only the part of a file it needs.

use std::path::PathBuf;
use std::sync::Arc;

use delegate::delegate;
use feedline_core::{
    ArrayView, Binding, Block, BlockStorage, Capabilities, Columnar, Fault, FileBacked,
    Fingerprint, Kind, OpPosition, Schema, Scratch, Source, Summary, Traffic, Value,
};

use crate::pipeline::{Branch, Edit};

struct FilePaths {
    folder: Arc<dyn Source>,
    schema: Schema,
}

impl Branch {
    /// If its first transform needs only a part of the source's files, leaves the reading to that.
    pub(super) fn defer_reading(&mut self) {
        let Some(op) = self.edits.first().and_then(Edit::op) else { return };
        let folder = &self.source;
        if folder.summary().format != "audio_folder" || folder.growth().is_some() {
            return;
        }
        let mut schema = folder.schema().clone();
        let Ok(Binding::Joint(kernel)) = op.bind(&mut schema.clone(), OpPosition::default()) else {
            return;
        };
        let Some((file, reader)) = kernel.partial_reader() else { return };
        if schema.fields[file].kind == Kind::Bytes && folder.files().has_paths(file) {
            schema.fields[file].kind = Kind::Text;
            self.source = Arc::new(FilePaths { folder: folder.clone(), schema });
            self.edits.insert(0, Edit::Step(reader));
        }
    }
}

impl Source for FilePaths {
    delegate! {
        to self.folder {
            fn rows(&self) -> u64;
            fn key(&self, row: u64) -> String;
            fn key_hash(&self, row: u64) -> u64;
            fn location(&self, row: u64) -> String;
            fn fingerprint(&self) -> Fingerprint;
            fn summary(&self) -> &Summary;
        }
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        self.folder.files().read_paths(row, values)
    }

    fn capabilities(&self) -> Capabilities<'_> {
        let cacheable = self.folder.capabilities().cacheable;
        let own = Capabilities::default().with_storage(self).with_files(self).with_columnar(self);
        Capabilities { cacheable, ..own }
    }
}

impl BlockStorage for FilePaths {
    delegate! {
        to self.folder.storage() {
            fn is_remote(&self) -> bool;
            fn traffic(&self) -> Traffic;
            fn take_warnings(&self) -> Vec<String>;
        }
        to self.folder {
            fn blocks(&self) -> Vec<Block>;
        }
    }
}

impl FileBacked for FilePaths {
    fn local_file(&self, row: u64) -> Option<PathBuf> {
        self.folder.files().local_file(row)
    }
}

impl Columnar for FilePaths {
    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.folder.columnar().column(field)
    }
}
