//! An audio folder as a table of paths, so that an op can read only the part of a file it needs.

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::{
    ArrayView, Binding, Block, BlockStorage, Capabilities, Columnar, Fault, FileBacked,
    Fingerprint, Kind, OpPosition, Schema, ScratchBuffers, Source, Summary, Traffic, Value,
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
    fn rows(&self) -> u64 {
        self.folder.rows()
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        self.folder.key(row)
    }

    fn key_hash(&self, row: u64) -> u64 {
        self.folder.key_hash(row)
    }

    fn location(&self, row: u64) -> String {
        self.folder.location(row)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut ScratchBuffers) -> Result<(), Fault> {
        self.folder.files().read_paths(row, values)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.folder.fingerprint()
    }

    fn summary(&self) -> &Summary {
        self.folder.summary()
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities {
            storage: Some(self),
            files: Some(self),
            columnar: Some(self),
            cacheable: self.folder.capabilities().cacheable,
            ..Capabilities::default()
        }
    }
}

impl BlockStorage for FilePaths {
    fn is_remote(&self) -> bool {
        self.folder.storage().is_remote()
    }

    fn blocks(&self) -> Vec<Block> {
        self.folder.blocks()
    }

    fn traffic(&self) -> Traffic {
        self.folder.storage().traffic()
    }

    fn take_warnings(&self) -> Vec<String> {
        self.folder.storage().take_warnings()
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
