//! The arithmetic behind `feedline.torch.AdaptiveBatchSize`.

use pyo3::prelude::*;

use crate::errors::OrRaise;

#[pyclass(module = "feedline._native")]
pub struct Goodput(feedline_plan::Goodput);

#[pymethods]
impl Goodput {
    #[new]
    fn new(py: Python<'_>, initial: u64, max: u64, parts: u64) -> PyResult<Self> {
        feedline_plan::Goodput::new(initial, max, parts).or_raise(py).map(Self)
    }

    fn add_gradients(
        &mut self,
        batch_size: u64,
        count: u64,
        mean_of_squares: f64,
        square_of_mean: f64,
    ) {
        self.0.add_gradients(batch_size, count, mean_of_squares, square_of_mean);
    }

    fn add_time(&mut self, batch_size: u64, computing: f64, stalled: f64) {
        self.0.add_time(batch_size, computing, stalled);
    }

    fn noise_scale(&self) -> Option<f64> {
        self.0.noise_scale()
    }

    fn gain(&self, batch_size: u64) -> f64 {
        self.0.gain(batch_size)
    }

    fn choose(&self, current: u64) -> u64 {
        self.0.choose(current)
    }

    fn state(&self, batch_size: u64) -> String {
        self.0.state(batch_size)
    }

    fn load_state(&mut self, py: Python<'_>, state: &str) -> PyResult<u64> {
        self.0.load_state(state).or_raise(py)
    }
}
