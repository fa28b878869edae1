//! Documents packed into rows of one length.

use std::slice;
use std::sync::Arc;

use feedline_core::seed::{combine, hash_bytes};
use feedline_core::{
    Array, Buffer, Cacheable, Capabilities, DType, Error, Fault, Field, Fingerprint, IGNORED_LABEL,
    Identity, Kind, Progress, Provenance, Result, Schema, Scratch, Source, Summary, Value, ensure,
};
use feedline_plan::{PackedRows, SequenceMethod};
use serde::Deserialize;

use super::Dataset;
use super::documents::{DocumentStats, Documents, NOT_IN_LOSS};

const FIELDS: [&str; 4] = ["input_ids", "labels", "position_ids", "segment_ids"];
const MAX_ROW: u64 = 1 << 26;
/// About the peak memory of packing, for each document.
const BYTES_PER_DOCUMENT: u64 = 64;

/// How [`Dataset::pack_sequences`] packs documents.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct SequenceOptions {
    /// How documents are arranged in rows.
    pub method: SequenceMethod,
    /// The field with each document's tokens.
    pub field: String,
    /// Required. If true, each label is the next token. If false, it is the same token, for a model
    /// that shifts the labels itself.
    pub shift_labels: Option<bool>,
    /// What fills the rest of a row. By default the tokenizer's pad id, or 0 if none is known.
    pub pad_id: Option<u32>,
    /// Whether bad documents are counted and left out, instead of failing.
    pub skip_bad: bool,
    /// Lets another thread watch or stop the work.
    #[serde(skip)]
    pub progress: Progress,
}

impl Default for SequenceOptions {
    fn default() -> Self {
        Self {
            method: SequenceMethod::default(),
            field: FIELDS[0].into(),
            shift_labels: None,
            pad_id: None,
            skip_bad: false,
            progress: Progress::default(),
        }
    }
}

struct Sequences {
    documents: Documents,
    rows: PackedRows,
    length: usize,
    options: SequenceOptions,
    shift_labels: bool,
    pad_id: u32,
    version: Option<u64>,
    fingerprint: Fingerprint,
    schema: Schema,
    summary: Summary,
}

impl Dataset {
    /// Packs the samples' tokens into rows of `length`, in which each token appears once. The rows
    /// have the fields `input_ids`, `labels`, `position_ids` and `segment_ids`.
    ///
    /// The transforms so far run now, and their tokens are stored in the user's cache folder.
    /// `options.shift_labels` is required.
    ///
    /// ```no_run
    /// let mut options = feedline::SequenceOptions::default();
    /// options.shift_labels = Some(true);
    /// let rows = feedline::open("tokens/*.parquet")?.pack_sequences(2048, &options)?;
    /// # Ok::<(), feedline::Error>(())
    /// ```
    pub fn pack_sequences(&self, length: u64, options: &SequenceOptions) -> Result<Self> {
        let is_in_range = (1..=MAX_ROW).contains(&length);
        ensure(is_in_range, || format!("length must be from 1 to 2^26, not {length}"))?;
        Self::refuse_followed(slice::from_ref(self), "pack_sequences")?;
        self.finishing.refuse("pack_sequences")?;
        let mut schema = self.schema().clone();
        let field = schema
            .require(&options.field)
            .map_err(|error| error.about("pack_sequences needs tokens, as Tokenize gives them"))?;
        let is_raw = matches!(schema.fields[field].kind, Kind::Text | Kind::Bytes);
        ensure(!is_raw, || {
            format!("{:?} must hold tokens; put Tokenize before pack_sequences", options.field)
        })?;
        let own = options.clone();
        Self::derived(slice::from_ref(self), &options.progress, move |parts, progress| {
            let sequences = Sequences::new(&parts[0], length, own.clone(), progress)?;
            Dataset::from_source(Arc::new(sequences))
        })
    }
}

impl Sequences {
    fn new(
        dataset: &Dataset,
        length: u64,
        options: SequenceOptions,
        progress: &Progress,
    ) -> Result<Self> {
        dataset.scanner().check_memory("pack_sequences", BYTES_PER_DOCUMENT)?;
        dataset.rotation().refuse_rotation("pack_sequences")?;
        let shift_labels = options.shift_labels.ok_or_else(Error::shift_labels_required)?;
        let pad_id = match options.pad_id {
            Some(given) => given,
            None => dataset.pad_id(&options.field)?.unwrap_or(0),
        };
        let (documents, stats, version) =
            Documents::of(dataset, &options.field, options.skip_bad, progress)?;
        let rows = PackedRows::new(stats.lengths.iter().copied(), length, options.method);
        if rows.rows() == 0 {
            let samples = dataset.len();
            return Err(Error::BadData(format!("none of the {samples} samples has a token")));
        }
        if stats.is_all_ignored() {
            return Err(Error::BadData(
                "the documents' labels or masks leave every token out of the loss. assistant_masks \
                 is all zeros if the chat template has no {% generation %} tags"
                    .into(),
            ));
        }
        let places: Vec<&str> = dataset.sources().map(|source| &*source.location).collect();
        let mut summary = Summary::new("sequences", places.join(" + "), 4 * rows.tokens());
        summary.has_query = dataset.sources().any(|source| source.has_query);
        summary.shift_labels = Some(shift_labels);
        summary.pad_ids = vec![(FIELDS[0].into(), pad_id)];
        summary.notes = notes(&rows, length, &stats);
        summary.problems = problems(&stats);
        let Fingerprint { keys, sizes, selection } = dataset.fingerprint;
        let fingerprint = Fingerprint {
            keys,
            sizes: stats.lengths.iter().copied().fold(sizes, combine),
            selection: combine(combine(selection, length), options.method as u64),
        };
        let length = length as usize;
        let mut schema =
            Schema::new(FIELDS.map(|name| Field::array(name, DType::I64, &[length])).into());
        schema.fields[0].kind = Kind::Tokens;
        schema.home = dataset.schema().home.clone();
        Ok(Self {
            documents,
            rows,
            length,
            options,
            shift_labels,
            pad_id,
            version,
            fingerprint,
            schema,
            summary,
        })
    }
}

fn notes(rows: &PackedRows, length: u64, stats: &DocumentStats) -> Vec<String> {
    let tokens = rows.tokens();
    let empty = stats.lengths.iter().filter(|&&len| len == 0).count() as u64;
    vec![format!(
        "{tokens} tokens of {} documents, with {:.2}% padding; {} documents go on in another row, and {} are empty",
        stats.lengths.len() as u64 - stats.skipped,
        100.0 * (1.0 - tokens as f64 / (rows.rows() * length) as f64),
        rows.split_documents(),
        empty - stats.skipped
    )]
}

fn problems(stats: &DocumentStats) -> Vec<String> {
    let events = stats.events.iter().filter(|(_, times)| **times > 0);
    let skipped =
        (stats.skipped > 0).then(|| format!("bad documents were left out: {}", stats.skipped));
    events.map(|(event, times)| format!("{event}: {times}")).chain(skipped).collect()
}

impl Source for Sequences {
    fn rows(&self) -> u64 {
        self.rows.rows()
    }

    fn schema(&self) -> &Schema {
        &self.schema
    }

    fn key(&self, row: u64) -> String {
        row.to_string()
    }

    fn key_hash(&self, row: u64) -> u64 {
        row
    }

    fn location(&self, row: u64) -> String {
        format!("packed row {row} of {}", self.summary.location)
    }

    fn read(&self, row: u64, values: &mut Vec<Value>, _: &mut Scratch) -> Result<(), Fault> {
        // One extra token, for the label of a document that continues in the next row.
        let new = || Buffer::zeroed(8 * (self.length + 1));
        let mut buffers = [new()?, new()?, new()?, new()?];
        let [ids, labels, positions, segments] =
            buffers.each_mut().map(|own| bytemuck::cast_slice_mut::<_, i64>(own));
        let mut at = 0;
        for (number, piece) in (1..).zip(self.rows.pieces(row)) {
            let end = at + piece.len as usize;
            let goes_on = piece.start + piece.len < self.rows.length_of(piece.document);
            ids[end] = IGNORED_LABEL;
            self.documents.copy(piece, &mut ids[at..end + usize::from(goes_on)])?;
            let shift = usize::from(self.shift_labels);
            labels[at..end].copy_from_slice(&ids[at + shift..end + shift]);
            if !self.shift_labels {
                labels[at] = IGNORED_LABEL;
            }
            positions[at..end].iter_mut().zip(0..).for_each(|(to, position)| *to = position);
            segments[at..end].fill(number);
            at = end;
        }
        if let Documents::Spooled { .. } = self.documents {
            ids[..at].iter_mut().for_each(|id| *id &= !NOT_IN_LOSS);
            for label in labels[..at].iter_mut().filter(|label| **label >= NOT_IN_LOSS) {
                *label = IGNORED_LABEL;
            }
        }
        ids[at..].fill(self.pad_id.into());
        labels[at..].fill(IGNORED_LABEL);
        positions[at..].iter_mut().zip(0..).for_each(|(to, position)| *to = position);
        let array = |buffer| Value::Array(Array::from_buffer(DType::I64, &[self.length], buffer));
        values.extend(buffers.map(array));
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    fn summary(&self) -> &Summary {
        &self.summary
    }

    fn capabilities(&self) -> Capabilities<'_> {
        Capabilities::default().with_cacheable(self)
    }
}

impl Cacheable for Sequences {
    fn identity(&self) -> Identity {
        let SequenceOptions { method, field, .. } = &self.options;
        let reading = format!("{:?}", (self.length, method, field, self.shift_labels, self.pad_id));
        let place = self.summary.location.clone();
        Identity { place, reading, is_versioned: self.version.is_some() }
    }

    fn provenance(&self, row: u64) -> Option<Provenance> {
        let stamp = self.version.unwrap_or(self.fingerprint.sizes);
        Some(Provenance { id: row, stamp, listed: 0 })
    }

    fn version(&self) -> Option<u64> {
        self.version.map(|version| combine(version, hash_bytes(self.identity().reading.as_bytes())))
    }
}
