//! Predicting a sample's time, in seconds, from its size, its random parameters and its earlier
//! epochs.

use std::collections::HashMap;

use feedline_core::CostFeatures;

/// A constant, and the cost features.
const INPUTS: usize = 1 + CostFeatures::TERMS;
/// The weight that a sample keeps with each later one, so that the fit follows a warming cache.
const DECAY: f64 = 0.9995;
const SWEEPS: usize = 50;
/// Starting a quicker sample early could gain nothing.
pub const MIN_NOTABLE: f64 = 1e-3;
/// About 10 MB.
const MAX_REMEMBERED: usize = 200_000;

/// A linear fit over all samples, and what each of the slowest took the last time.
#[derive(Default)]
pub struct CostModel {
    /// The normal equations of least squares.
    products: [[f64; INPUTS]; INPUTS],
    targets: [f64; INPUTS],
    weights: [f64; INPUTS],
    history: HashMap<u64, (f32, CostFeatures)>,
    /// Quicker samples are no longer remembered, since the history has been full.
    floor: f32,
    /// The longest that any sample has taken.
    pub slowest: f64,
}

fn inputs(features: &CostFeatures) -> [f64; INPUTS] {
    let terms = features.terms();
    std::array::from_fn(|at| at.checked_sub(1).map_or(1.0, |term| terms[term].into()))
}

impl CostModel {
    /// Learns that the sample at `index` took `time`. The fit changes only with `refit`.
    pub fn observe(&mut self, index: u64, features: CostFeatures, time: f64) {
        let inputs = inputs(&features);
        for (row, input) in inputs.iter().enumerate() {
            self.targets[row] = DECAY * self.targets[row] + input * time;
            for (product, other) in self.products[row].iter_mut().zip(inputs) {
                *product = DECAY * *product + input * other;
            }
        }
        self.slowest = self.slowest.max(time);
        // A sample that was slow once may be again, so its time only halves with each quick turn.
        let time = time.max(self.recall(index, &features).map_or(0.0, |earlier| earlier / 2.0));
        if time < MIN_NOTABLE.max(self.floor.into()) {
            self.history.remove(&index);
            return;
        }
        self.history.insert(index, (time as f32, features));
        if self.history.len() > MAX_REMEMBERED {
            let mut times: Vec<f32> = self.history.values().map(|&(time, _)| time).collect();
            self.floor = *times.select_nth_unstable_by(MAX_REMEMBERED / 2, f32::total_cmp).1;
            self.history.retain(|_, (time, _)| *time > self.floor);
        }
    }

    /// Least squares with no weight below 0, one weight at a time. More work never takes less time.
    pub fn refit(&mut self) {
        // The size goes first, so that it gets the credit while the samples are too few to tell.
        for at in (0..SWEEPS * INPUTS).map(|turn| (turn + 1) % INPUTS) {
            let products = &self.products[at];
            if products[at] > 0.0 {
                let fitted: f64 = products.iter().zip(self.weights).map(|(p, w)| p * w).sum();
                let weight = self.weights[at] + (self.targets[at] - fitted) / products[at];
                self.weights[at] = weight.max(0.0);
            }
        }
    }

    fn predict(&self, index: u64, features: &CostFeatures) -> f64 {
        self.recall(index, features).unwrap_or_else(|| self.fitted(features))
    }

    /// The same, unless all that is known is that the sample is like any other. Among a few very
    /// slow samples, the mean alone would make every one look slow.
    pub fn predict_if_odd(&self, index: u64, features: &CostFeatures, margin: f64) -> Option<f64> {
        let mean = self.targets[0] / self.products[0][0];
        let is_odd = self.history.contains_key(&index) || self.fitted(features) > margin * mean;
        is_odd.then(|| self.predict(index, features))
    }

    /// What the sample took before, corrected for the difference that its random parameters make.
    fn recall(&self, index: u64, features: &CostFeatures) -> Option<f64> {
        let (time, earlier) = self.history.get(&index)?;
        Some((f64::from(*time) + self.fitted(features) - self.fitted(earlier)).max(0.0))
    }

    pub fn last_time(&self, index: u64) -> Option<f64> {
        self.history.get(&index).map(|&(time, _)| time.into())
    }

    fn fitted(&self, features: &CostFeatures) -> f64 {
        inputs(features).iter().zip(self.weights).map(|(input, weight)| input * weight).sum()
    }
}

#[cfg(test)]
mod tests {
    use feedline_core::seed::Rng;

    use super::*;

    fn features(bytes: u64, draw: f32) -> CostFeatures {
        let mut features = CostFeatures::of_size(bytes);
        features.add(draw);
        features
    }

    /// 2 ms, 10 ms a megabyte, and 30 ms if a coin says so, each within a tenth.
    fn trained() -> CostModel {
        let mut model = CostModel::default();
        let mut rng = Rng::new(1);
        for index in 0..500 {
            let bytes = rng.below(1_000_000);
            let coin = rng.chance(0.1);
            let time = 0.002 + bytes as f64 * 1e-8 + 0.03 * f64::from(coin);
            model.observe(index, features(bytes, coin.into()), time * rng.uniform(0.9, 1.1));
        }
        model.refit();
        model
    }

    fn is_near(predicted: f64, expected: f64) -> bool {
        (predicted / expected - 1.0).abs() < 0.1
    }

    #[test]
    fn an_unseen_sample_is_predicted_from_its_size_and_random_parameters() {
        let model = trained();
        assert!(is_near(model.predict(1000, &features(50_000_000, 0.0)), 0.502));
        assert!(is_near(model.predict(1000, &features(100_000, 1.0)), 0.033));
    }

    #[test]
    fn a_seen_sample_is_predicted_from_its_past_and_its_new_random_parameters() {
        let mut model = trained();
        model.observe(1000, features(0, 1.0), 0.1);
        assert!(is_near(model.predict(1000, &features(0, 1.0)), 0.1));
        assert!(is_near(model.predict(1000, &features(0, 0.0)), 0.07));
        for _ in 0..8 {
            model.observe(1000, features(0, 0.0), 0.002);
        }
        assert!(is_near(model.predict(1000, &features(0, 0.0)), 0.002));
    }

    #[test]
    fn a_few_slow_samples_do_not_make_unseen_ones_odd() {
        let mut model = CostModel::default();
        (0..1000).for_each(|index| {
            model.observe(
                index,
                CostFeatures::default(),
                if index % 100 == 0 { 2.0 } else { 0.002 },
            )
        });
        model.refit();
        assert_eq!(model.predict_if_odd(5000, &CostFeatures::default(), 1.25), None);
        assert_eq!(model.predict_if_odd(900, &CostFeatures::default(), 1.25), Some(2.0));
    }

    #[test]
    fn a_full_history_keeps_the_slowest() {
        let mut model = CostModel::default();
        for index in 0..3 * MAX_REMEMBERED as u64 {
            let time = if index % 1000 == 0 { 1.0 } else { 0.01 + (index % 97) as f64 * 1e-4 };
            model.observe(index, CostFeatures::default(), time);
            assert!(model.history.len() <= MAX_REMEMBERED);
        }
        assert!(
            (0..600).all(|slow| model.recall(slow * 1000, &CostFeatures::default()) == Some(1.0))
        );
    }
}
