//! The tasks of `dedup`, as other machines are told of them.

use std::ffi::OsString;
use std::path::Path;

use feedline_core::Result;
use feedline_io::Stores;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::field;
use super::matching::Matching;
use super::method::{Comparer, Settings};
use super::signatures::{Outline, Signatures, Signed, sign};
use crate::errand::{Errand, Site};
use crate::job::Job;

/// The signatures come back with the result, so the helpers need not see the scratch folder.
#[derive(Serialize, Deserialize)]
pub struct Signing {
    pub settings: Settings,
    /// Whether it is for the dataset that the source is compared against.
    pub is_other: bool,
    /// The number of the dataset's first sample.
    pub first: u32,
    pub skips_bad: bool,
}

impl Errand for Signing {
    const NAME: &'static str = "sign";
    type Task = Vec<u64>;
    type Output = (Signed, ByteBuf);

    fn prepare(
        self,
        site: &Site,
    ) -> Result<impl Fn(Vec<u64>, &Job) -> Result<Self::Output> + Send + Sync + 'static> {
        let comparer = Comparer::with(self.settings, site.reveal.clone());
        let source = site.dataset(0)?;
        let prepared = match self.is_other {
            true => {
                comparer.prepare(&field::align(source, site.dataset(1)?, &comparer.settings)?)?
            }
            false => comparer.prepare(source)?,
        };
        Ok(move |indices: Vec<u64>, job: &Job| {
            let _held = prepared.read.pin_each(indices.iter().copied());
            let mut file = ByteBuf::new();
            let add = |bytes: &[u8]| {
                file.extend_from_slice(bytes);
                Ok(())
            };
            let signed =
                sign(job, (&comparer, &prepared), (self.first, &indices), self.skips_bad, add)?;
            Ok((signed, file))
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Pairing {
    pub settings: Settings,
    pub scratch: OsString,
    pub signatures: Outline,
    pub boundary: Option<u32>,
    pub parts: usize,
}

impl Errand for Pairing {
    const NAME: &'static str = "pair";
    type Task = usize;
    type Output = bool;

    fn prepare(
        self,
        site: &Site,
    ) -> Result<impl Fn(usize, &Job) -> Result<bool> + Send + Sync + 'static> {
        let Self { settings, scratch, signatures, boundary, parts } = self;
        let scratch = Stores::default().address(Path::new(&scratch))?;
        let comparer = Comparer::with(settings, site.reveal.clone());
        let signatures = Signatures::open(signatures, &scratch)?;
        Ok(move |task, job: &Job| {
            Matching { comparer: &comparer, signatures: &signatures, boundary }
                .pair(job, &scratch, parts, task)
        })
    }
}
