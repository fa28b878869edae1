//! Mixing datasets in exact proportions.

use std::sync::Arc;

use feedline_core::{Fingerprint, Progress, Result};

use super::Dataset;
use super::blend::{Blend, MixOptions};
use super::index::Index;

impl Dataset {
    /// The samples of `parts`, evenly interleaved in the exact proportions of `options.weights`.
    /// The parts' fields must agree.
    ///
    /// A part contributes all its samples before it repeats one, and each repeat gets its own
    /// random parameters. If an epoch uses only some of a part, later epochs use the rest.
    ///
    /// ```
    /// use feedline::{Array, Dataset, MixOptions};
    ///
    /// let part = |len| feedline::from_arrays([("x", Array::from_vec(vec![0u8; len], &[len])?.into())]);
    /// let mut options = MixOptions::default();
    /// options.weights = Some(vec![3.0, 1.0]);
    /// // The small part is repeated until the large one has run out.
    /// assert_eq!(Dataset::mix(&[part(90)?, part(10)?], &options)?.len(), 120);
    /// # Ok::<(), feedline::Error>(())
    /// ```
    pub fn mix(parts: &[Dataset], options: &MixOptions) -> Result<Self> {
        Self::refuse_followed(parts, "mix")?;
        let options = options.clone();
        Self::derived(parts, &Progress::default(), move |parts, _| {
            let lens: Vec<u64> = parts.iter().map(Dataset::len).collect();
            let blend = Blend::new(lens, &options).map_err(|error| error.about("mix"))?;
            let joined = Self::concat(parts)?;
            let selection = blend.hash(joined.fingerprint.selection);
            let index = Arc::new(Index::mix(joined.index.clone(), blend));
            Ok(Self {
                index,
                fingerprint: Fingerprint { selection, ..joined.fingerprint },
                ..joined
            })
        })
    }
}
