//! The figures as users get and store them, and the ops that are made from them.

use std::collections::BTreeMap;

use feedline_core::{Error, Result};
use feedline_ops::{Normalize, OneOrMany, Standardize};
use serde::{Deserialize, Serialize};

use super::Sizes;

pub const VERSION: u32 = 1;

/// What a whole dataset holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Statistics {
    #[serde(rename = "feedline_statistics")]
    pub(super) version: u32,
    /// The samples that are described.
    pub samples: u64,
    /// The bad ones that were left out.
    pub skipped: u64,
    /// What was wrong with the first 100 of those.
    pub reasons: Vec<String>,
    /// The fields.
    pub fields: Vec<FieldStatistics>,
}

/// One field. Its figures are for each channel, and `None` for one with no finite number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FieldStatistics {
    /// Its name.
    pub name: String,
    /// The samples that have no value for it.
    pub missing: u64,
    /// Its numbers that are NaN or infinite, and were left out.
    pub not_finite: u64,
    /// The mean of all numbers, so that a large image weighs more than a small one.
    pub mean: Vec<Option<f64>>,
    /// Their standard deviation, with their count as the divisor.
    pub std: Vec<Option<f64>>,
    /// The least.
    pub min: Vec<Option<f64>>,
    /// The greatest.
    pub max: Vec<Option<f64>>,
    /// What those four were divided by: 255 for uint8 images, and otherwise 1.
    pub scale: f64,
    /// The axis of the channels, 0 or -1, unless all numbers were taken together.
    pub channel_axis: Option<i8>,
    /// Each value with its count, if they are integers or short strings of at most 100,000 kinds.
    pub counts: Option<Vec<(serde_json::Value, u64)>>,
    /// Such as `height` and `width`, `length`, `characters` or `bytes`.
    pub sizes: BTreeMap<String, Sizes>,
}

impl Statistics {
    /// Reads what `feedline statistics --json` or serde wrote.
    pub fn from_json(text: &str) -> Result<Self> {
        let wrong =
            |error| Error::Argument(format!("these are not Feedline's statistics: {error}"));
        let json: serde_json::Value = serde_json::from_str(text).map_err(wrong)?;
        match json["feedline_statistics"].as_u64() {
            Some(version) if version > VERSION.into() => Err(Error::Argument(format!(
                "these statistics have version {version}; upgrade Feedline to read them"
            ))),
            _ => serde_json::from_value(json).map_err(wrong),
        }
    }

    /// The op that gives the image `field` a mean of 0 and a deviation of 1. By default the only image.
    pub fn normalize(&self, field: Option<&str>) -> Result<Normalize> {
        let is_scaled = |own: &FieldStatistics| own.scale > 1.0;
        let is_picture = |own: &FieldStatistics| {
            let has = |size: &str| own.sizes.contains_key(size);
            has("height") && !has("depth") && own.channel_axis != Some(0)
        };
        // Any table may have a matrix of floats, so it is an image only where nothing else is.
        let takes_any = field.is_some() || !self.fields.iter().any(is_scaled);
        let fits = |own: &FieldStatistics| is_scaled(own) || takes_any && is_picture(own);
        let own = self.only("Normalize", field, "images", fits)?;
        let [mean, std] = own.moments(1.0)?;
        let max_value = (!is_scaled(own)).then_some(1.0);
        Ok(Normalize::new(mean, std).field(field.map(String::from)).max_value(max_value))
    }

    /// The same for a column, or a row of features. By default the only one.
    pub fn standardize(&self, field: Option<&str>) -> Result<Standardize> {
        let fits = |own: &FieldStatistics| !own.mean.is_empty() && own.channel_axis != Some(0);
        let own = self.only("Standardize", field, "numbers with any channels last", fits)?;
        let [mean, std] = own.moments(own.scale)?;
        Ok(Standardize::new(mean, std).field(own.name.clone()))
    }

    fn only(
        &self,
        op: &str,
        field: Option<&str>,
        needs: &str,
        fits: impl Fn(&FieldStatistics) -> bool,
    ) -> Result<&FieldStatistics> {
        let fitting: Vec<_> = self.fields.iter().filter(|own| fits(own)).collect();
        let names: Vec<_> = fitting.iter().map(|own| &own.name).collect();
        let found = match (field, &fitting[..]) {
            (None, [only]) => Some(only),
            _ => fitting.iter().find(|own| Some(&*own.name) == field),
        };
        found.copied().ok_or_else(|| {
            let advice = if names.is_empty() {
                "none".into()
            } else {
                format!("{names:?}; name one with field=")
            };
            Error::Argument(format!(
                "{op} needs the statistics of {needs}, and these have {advice}"
            ))
        })
    }
}

impl FieldStatistics {
    /// The means and deviations, times `factor`. A constant channel is only shifted.
    fn moments(&self, factor: f64) -> Result<[OneOrMany<f64>; 2]> {
        let all = |figures: &[Option<f64>], change: &dyn Fn(f64) -> f64| {
            let figures = figures.iter().map(|figure| figure.map(change));
            figures.collect::<Option<_>>().map(OneOrMany::Many).ok_or_else(|| {
                Error::Argument(format!("a channel of {:?} has no finite number", self.name))
            })
        };
        let std = |std: f64| if std == 0.0 { 1.0 } else { std * factor };
        Ok([all(&self.mean, &|mean| mean * factor)?, all(&self.std, &std)?])
    }
}
