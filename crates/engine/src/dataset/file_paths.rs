//! An audio folder as a table of paths, so that an op can read only the part of a file it needs.

use std::path::PathBuf;
use std::sync::Arc;

use feedline_core::{
    ArrayView, Binding, Block, Fault, Fingerprint, Identity, Kind, Place, Provenance, Schema,
    Source, Spares, Step, Summary, Traffic, Value,
};

use crate::pipeline::{Branch, Edit};

struct FilePaths {
    folder: Arc<dyn Source>,
    schema: Schema,
}

impl Branch {
    /// If its first transform needs only a part of the source's files, leaves the reading to that.
    pub(super) fn defer_reading(&mut self) {
        let Some(Edit::Step(Step::Op(op))) = self.edits.first() else { return };
        let folder = &self.source;
        if folder.summary().format != "audio_folder" || folder.growth().is_some() {
            return;
        }
        let mut schema = folder.schema().clone();
        let Ok(Binding::Joint(kernel)) = op.bind(&mut schema.clone(), Place::default()) else {
            return;
        };
        let Some((file, reader)) = kernel.partial_reader() else { return };
        if schema.fields[file].kind == Kind::Bytes && folder.has_paths(file) {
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

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Spares) -> Result<(), Fault> {
        self.folder.read_paths(row, values)
    }

    fn column(&self, field: usize) -> Option<ArrayView<'_>> {
        self.folder.column(field)
    }

    fn is_remote(&self) -> bool {
        self.folder.is_remote()
    }

    fn blocks(&self) -> Vec<Block> {
        self.folder.blocks()
    }

    fn local_file(&self, row: u64) -> Option<PathBuf> {
        self.folder.local_file(row)
    }

    fn traffic(&self) -> Traffic {
        self.folder.traffic()
    }

    fn take_notices(&self) -> Vec<String> {
        self.folder.take_notices()
    }

    fn identity(&self) -> Identity {
        self.folder.identity()
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        self.folder.provenance(row)
    }

    fn fingerprint(&self) -> Fingerprint {
        self.folder.fingerprint()
    }

    fn summary(&self) -> &Summary {
        self.folder.summary()
    }
}
