//! GPU utilisation from NVML, which is loaded at run time if it is installed.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use feedline_core::{lock, machine};
use feedline_sys::PerProcess;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::Serialize;

/// The driver itself averages over up to a second.
const INTERVAL: Duration = Duration::from_secs(1);

/// A snapshot of one GPU.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct GpuStats {
    /// Its index, as shown by `nvidia-smi`.
    pub index: u32,
    /// Its model.
    pub name: String,
    /// The share of the last second or less in which it ran a kernel.
    pub utilisation: f64,
    /// The bytes of its memory that are in use.
    pub memory_used: u64,
    /// Its total memory in bytes.
    pub memory_total: u64,
}

#[derive(Default)]
struct Latest {
    queried_at: Option<Instant>,
    utilisation: Option<f64>,
    /// Set while a query is running, and for good if no query has ever succeeded.
    is_paused: bool,
}

static LIBRARY: PerProcess<Result<Nvml, String>> = PerProcess::new();
static LATEST: PerProcess<Mutex<Latest>> = PerProcess::new();

/// Reads the visible GPUs, in CUDA's order as far as that is known. The error says why there are
/// none.
pub fn read() -> Result<Vec<GpuStats>, String> {
    let load = || {
        Nvml::init().map_err(|error| match error {
            NvmlError::LibloadingError(_) => {
                "NVIDIA's NVML (libnvidia-ml.so.1) is not installed".into()
            }
            other => format!("NVML could not start: {other}"),
        })
    };
    let nvml = LIBRARY.get_or_make(load).as_ref()?;
    let query = || -> Result<Vec<GpuStats>, NvmlError> {
        let mut all = Vec::new();
        for index in 0..nvml.device_count()? {
            let device = nvml.device_by_index(index)?;
            all.push((index, device.uuid()?, device));
        }
        let describe = |(index, _, device): &(u32, String, nvml_wrapper::Device<'_>)| {
            let memory = device.memory_info()?;
            Ok(GpuStats {
                index: *index,
                name: device.name()?,
                utilisation: f64::from(device.utilization_rates()?.gpu) / 100.0,
                memory_used: memory.used,
                memory_total: memory.total,
            })
        };
        let Ok(visible) = std::env::var("CUDA_VISIBLE_DEVICES") else {
            return all.iter().map(describe).collect();
        };
        let named = |name: &str| {
            let is_uuid = name.starts_with("GPU-");
            all.iter().find(|(index, uuid, _)| {
                name.parse() == Ok(*index) || is_uuid && uuid.starts_with(name)
            })
        };
        visible.split(',').map(str::trim).map_while(named).map(describe).collect()
    };
    match query() {
        Ok(all) if all.is_empty() => Err("NVML shows no GPU that this process may use".into()),
        answer => answer.map_err(|error| format!("the NVML query failed: {error}")),
    }
}

/// The latest utilisation of this rank's GPU. The driver can be slow, so it is queried in the
/// background.
pub fn latest() -> Option<f64> {
    let mut latest = lock(LATEST.get());
    if !latest.is_paused
        && latest.queried_at.is_none_or(|queried_at| queried_at.elapsed() >= INTERVAL)
    {
        // Start no other query until this one returns.
        latest.is_paused = true;
        let _ = thread::Builder::new().name("feedline-gpu".into()).spawn(|| {
            let local = |all: Vec<GpuStats>| all[machine::local_rank() % all.len()].utilisation;
            let utilisation = read().ok().map(local);
            let is_paused = utilisation.is_none() && lock(LATEST.get()).utilisation.is_none();
            *lock(LATEST.get()) =
                Latest { queried_at: Some(Instant::now()), utilisation, is_paused };
        });
    }
    latest.utilisation
}
