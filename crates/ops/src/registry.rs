//! Every op by name: how Python makes one, and what its generator reads.

use feedline_core::{Error, Op, Result, Step};
use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json, json};

use crate::define::{Behaviour, Declared};

const OPS: &[Entry] = &[
    entry::<crate::ReadFile>(),
    entry::<crate::DecodeImage>(),
    entry::<crate::Resize>(),
    entry::<crate::CenterCrop>(),
    entry::<crate::RandomCrop>(),
    entry::<crate::RandomResizedCrop>(),
    entry::<crate::RandomHorizontalFlip>(),
    entry::<crate::RandomVerticalFlip>(),
    entry::<crate::RandomRotation>(),
    entry::<crate::RandomAffine>(),
    entry::<crate::ColorJitter>(),
    entry::<crate::Grayscale>(),
    entry::<crate::RandomGrayscale>(),
    entry::<crate::GaussianBlur>(),
    entry::<crate::RandomPosterize>(),
    entry::<crate::RandomSolarize>(),
    entry::<crate::RandomAutocontrast>(),
    entry::<crate::RandomEqualize>(),
    entry::<crate::RandomInvert>(),
    entry::<crate::RandomAdjustSharpness>(),
    entry::<crate::RandAugment>(),
    entry::<crate::TrivialAugmentWide>(),
    entry::<crate::AutoAugment>(),
    entry::<crate::Normalize>(),
    entry::<crate::RandomErasing>(),
    entry::<crate::MixUp>(),
    entry::<crate::CutMix>(),
    entry::<crate::RandomApply>(),
    entry::<crate::RandomChoice>(),
    entry::<crate::RandomShortestSize>(),
    entry::<crate::ScaleJitter>(),
    entry::<crate::RandomIoUCrop>(),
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
}

const fn entry<T: Op + Behaviour + Declared + DeserializeOwned + JsonSchema + 'static>() -> Entry {
    Entry {
        name: T::NAME,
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
        Some(entry) => (entry.make)(params),
        None => Err(Error::Argument(format!("there is no op called {name:?}"))),
    }
}

/// Each op's name, JSON schema and defaults, and whether it is random.
pub fn describe_all() -> Json {
    OPS.iter().map(|entry| (entry.describe)()).collect()
}
