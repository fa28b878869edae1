//! MLPerf Storage's training workloads, and their files at any scale.

use feedline_core::seed::Rng;
use feedline_io::synthetic::{Container, MadeFile};
use serde::Serialize;

pub const VALID_EPOCHS: u64 = 5;
const VALID_STEPS: u64 = 500;
const VALID_TIMES_RAM: u64 = 5;
/// An epoch has no fewer. Below that, a scale shrinks the records and the step alike.
const MIN_STEPS: u64 = 4;
const MIN_RECORD_BYTES: f64 = 64.0;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Workload {
    Unet3d,
    Resnet50,
    Cosmoflow,
    Checkpoint,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Accelerator {
    A100,
    H100,
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub name: &'static str,
    container: Container,
    /// The mean and the standard deviation.
    record_bytes: (f64, f64),
    pub records_a_file: u64,
    pub batch_size: u64,
    /// For an A100 and an H100.
    step_seconds: [f64; 2],
    pub passes_at: f64,
}

impl Workload {
    pub fn training(self) -> Option<Spec> {
        match self {
            Self::Unet3d => Some(Spec {
                name: "unet3d",
                container: Container::Npz,
                record_bytes: (146_600_628.0, 68_341_808.0),
                records_a_file: 1,
                batch_size: 7,
                step_seconds: [0.636, 0.323],
                passes_at: 0.9,
            }),
            Self::Resnet50 => Some(Spec {
                name: "resnet50",
                container: Container::TfRecord,
                record_bytes: (114_660.0, 0.0),
                records_a_file: 1251,
                batch_size: 400,
                step_seconds: [0.435, 0.224],
                passes_at: 0.9,
            }),
            Self::Cosmoflow => Some(Spec {
                name: "cosmoflow",
                container: Container::TfRecord,
                record_bytes: (2_828_486.0, 71_311.0),
                records_a_file: 1,
                batch_size: 1,
                step_seconds: [0.00551, 0.0035],
                passes_at: 0.7,
            }),
            Self::Checkpoint => None,
        }
    }
}

/// A workload at some scale.
pub struct Scaled {
    pub valid_samples: u64,
    /// The share of their true size that records and steps have.
    pub shrunk: f64,
    pub record_bytes: u64,
    pub step_seconds: f64,
    pub files: Vec<MadeFile>,
}

impl Spec {
    pub fn scaled(&self, scale: f64, accelerator: Accelerator, ranks: u64, ram: u64) -> Scaled {
        let step = self.batch_size * ranks;
        let (mean, deviation) = self.record_bytes;
        let valid_samples =
            (VALID_STEPS * step).max(((VALID_TIMES_RAM * ram) as f64 / mean).ceil() as u64);
        let wanted = scale * valid_samples as f64;
        let samples = (wanted.ceil() as u64).max(MIN_STEPS * step);
        let shrunk = (wanted / (MIN_STEPS * step) as f64).clamp(MIN_RECORD_BYTES / mean, 1.0);
        let file = |number: u64| {
            // Twelve uniform numbers add up to a normal one nearly enough.
            let mut rng = Rng::new(number);
            let normal: f64 = (0..12).map(|_| rng.uniform(-0.5, 0.5)).sum();
            let ending = if self.container == Container::Npz { "npz" } else { "tfrecord" };
            let record_bytes = (shrunk * (mean + deviation * normal.clamp(-2.0, 2.0))) as u64;
            let name = format!("{number:08}.{ending}");
            MadeFile { name, container: self.container, records: self.records_a_file, record_bytes }
        };
        Scaled {
            valid_samples,
            shrunk,
            record_bytes: (shrunk * mean) as u64,
            step_seconds: shrunk * self.step_seconds[accelerator as usize],
            files: (0..samples.div_ceil(self.records_a_file)).map(file).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_valid_run_has_500_steps_and_five_times_the_memory() {
        let unet = Workload::Unet3d.training().unwrap();
        assert_eq!(unet.scaled(1.0, Accelerator::H100, 2, 1 << 30).files.len(), 7000);
        let large = unet.scaled(1.0, Accelerator::A100, 1, 1_466_006_280_000);
        assert_eq!((large.files.len(), large.step_seconds, large.shrunk), (50_000, 0.636, 1.0));
        let mean = large.files.iter().map(|file| file.record_bytes as f64).sum::<f64>() / 50_000.0;
        assert!((mean / 146_600_628.0 - 1.0).abs() < 0.01);
        let small = unet.scaled(0.0008, Accelerator::H100, 1, 1 << 30);
        assert_eq!((small.files.len(), small.record_bytes), (28, 14_660_062));
    }
}
