//! Every op by name: how Python makes one, and what its generator reads.

use feedline_core::{Error, Op, Result, Step};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

use crate::define::{Behaviour, Declared};
use crate::{OneOrMany, Together};

const OPS: &[Entry] = &[
    entry::<crate::ReadFile>(),
    image_entry::<crate::DecodeImage>(),
    image_entry::<crate::Resize>(),
    image_entry::<crate::CenterCrop>(),
    image_entry::<crate::RandomCrop>(),
    image_entry::<crate::RandomResizedCrop>(),
    image_entry::<crate::RandomHorizontalFlip>(),
    image_entry::<crate::RandomVerticalFlip>(),
    image_entry::<crate::RandomRotation>(),
    image_entry::<crate::RandomAffine>(),
    image_entry::<crate::ColorJitter>(),
    image_entry::<crate::Grayscale>(),
    image_entry::<crate::RandomGrayscale>(),
    image_entry::<crate::GaussianBlur>(),
    image_entry::<crate::RandomPosterize>(),
    image_entry::<crate::RandomSolarize>(),
    image_entry::<crate::RandomAutocontrast>(),
    image_entry::<crate::RandomEqualize>(),
    image_entry::<crate::RandomInvert>(),
    image_entry::<crate::RandomAdjustSharpness>(),
    image_entry::<crate::RandAugment>(),
    image_entry::<crate::TrivialAugmentWide>(),
    image_entry::<crate::AutoAugment>(),
    image_entry::<crate::Normalize>(),
    image_entry::<crate::RandomErasing>(),
    entry::<crate::MixUp>(),
    entry::<crate::CutMix>(),
    entry::<crate::RandomApply>(),
    entry::<crate::RandomChoice>(),
    image_entry::<crate::RandomShortestSize>(),
    image_entry::<crate::ScaleJitter>(),
    image_entry::<crate::RandomIoUCrop>(),
    entry::<crate::SanitizeBoundingBoxes>(),
    entry::<crate::SampleFrames>(),
    entry::<crate::Tokenize>(),
    entry::<crate::DecodeAudio>(),
    entry::<crate::Resample>(),
    entry::<crate::ToMono>(),
    entry::<crate::SpeedPerturbation>(),
    entry::<crate::PadOrTrim>(),
    entry::<crate::LogMelSpectrogram>(),
    entry::<crate::WhisperLogMel>(),
    entry::<crate::SpecAugment>(),
    entry::<crate::Standardize>(),
    entry::<crate::Cast>(),
    entry::<crate::ChannelsFirst>(),
    entry::<crate::ResampleVolume>(),
    entry::<crate::PadVolume>(),
    entry::<crate::RandomVolumeCrop>(),
    entry::<crate::RandomVolumeFlip>(),
    entry::<crate::ClipIntensity>(),
    entry::<crate::NormalizeIntensity>(),
    entry::<crate::RandomBrightness>(),
    entry::<crate::RandomGaussianNoise>(),
];

struct Entry {
    name: &'static str,
    make: fn(Map<String, Json>) -> Result<Step>,
    describe: fn() -> Json,
    /// Whether `field` may be a list, which [`Together`] takes care of.
    takes_lists: bool,
}

const fn entry<T: Op + Behaviour + Declared + DeserializeOwned + JsonSchema + 'static>() -> Entry {
    Entry {
        name: T::NAME,
        takes_lists: false,
        make: |given| {
            let mut params = T::defaults();
            params.extend(given);
            let op: T = serde_path_to_error::deserialize(Json::Object(params))
                .map_err(|error| Error::Argument(in_plain_words(&error)).about(T::NAME))?;
            Op::check(&op)?;
            Ok(op.into())
        },
        describe: || {
            let settings = SchemaSettings::default().with(|s| s.inline_subschemas = true);
            let schema = settings.into_generator().into_root_schema_for::<T>();
            json!({"name": T::NAME, "random": T::RANDOM, "takes_statistics": T::TAKES_STATISTICS, "schema": schema, "defaults": T::defaults()})
        },
    }
}

const fn image_entry<T: Op + Behaviour + Declared + DeserializeOwned + JsonSchema + 'static>()
-> Entry {
    Entry { takes_lists: true, ..entry::<T>() }
}

impl Entry {
    fn made(&self, mut params: Map<String, Json>) -> Result<Step> {
        if !self.takes_lists || !params.get("field").is_some_and(Json::is_array) {
            return (self.make)(params);
        }
        let names: Vec<String> = serde_json::from_value(params["field"].take())
            .map_err(|_| Error::Argument("field must list names".into()).about(self.name))?;
        Together::new((self.make)(params)?, names).map(Step::from)
    }

    fn described(&self) -> Json {
        let mut op = (self.describe)();
        if self.takes_lists {
            let field = &mut op["schema"]["properties"]["field"];
            let own = field["description"].as_str().unwrap_or_default();
            let description = format!("{own} A list treats several fields with one draw.");
            let names = OneOrMany::<String>::json_schema(&mut SchemaGenerator::default());
            *field = json!({"anyOf": [names, {"type": "null"}], "description": description});
        }
        op
    }
}

/// Whether the op called `name` takes a list as its `field`.
pub(crate) fn takes_lists(name: &str) -> bool {
    OPS.iter().any(|entry| entry.name == name && entry.takes_lists)
}

/// Python users should not have to know Rust's type names.
fn in_plain_words(error: &impl ToString) -> String {
    let words = [
        ("expected u8", "expected an integer from 0 to 255"),
        ("expected u32", "expected an integer that is not negative"),
        ("expected u64", "expected an integer that is not negative"),
        ("expected f64", "expected a finite number"),
        ("unknown variant", "unknown value"),
    ];
    words.iter().fold(error.to_string(), |message, (rust, plain)| message.replace(rust, plain))
}

/// Makes the op called `name`. Optional parameters may be left out.
pub fn make(name: &str, params: Map<String, Json>) -> Result<Step> {
    match OPS.iter().find(|entry| entry.name == name) {
        Some(entry) => entry.made(params),
        None => Err(Error::Argument(format!("there is no op called {name:?}"))),
    }
}

/// Each op's name, JSON schema and defaults, and whether it is random.
pub fn describe_all() -> Json {
    OPS.iter().map(Entry::described).collect()
}
