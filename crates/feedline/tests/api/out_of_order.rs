use std::time::Duration;

use feedline::{Array, Column, Dataset, Loader, LoaderOptions, OnError, State, Value, ops};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Images of several sizes, which are made a row at a time and in chunks. Each 13th is too small.
fn ragged_images(count: usize) -> Dataset {
    let image = |n: usize| {
        let side = if n % 13 == 12 { 2 } else { 4 + n % 3 };
        Array::from_vec((0..side * side).map(|at| (at + n) as u8).collect(), &[side, side]).unwrap()
    };
    let data = feedline::from_arrays([("image", Column::Ragged((0..count).map(image).collect()))]);
    data.unwrap().map([ops::RandomCrop::new(3).into()]).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// Each leg is (batch size, world size, workers, batches of memory, slip, steps before it stops).
    #[test]
    fn chunks_on_real_threads_give_each_good_sample_once(
        count in 1usize..2000,
        seed: u64,
        has_timeout: bool,
        legs in prop::collection::vec((1u64..99, 1u64..4, 0usize..6, 1u64..9, 0u64..5, 0usize..9), 0..4),
    ) {
        let data = ragged_images(count);
        let mut states = Vec::new();
        let mut seen = Vec::new();
        let mut errors = 0;
        for (batch_size, world_size, workers, room, slip, steps) in legs.into_iter().chain([(64, 2, 3, 4, 2, usize::MAX)]) {
            let saved = std::mem::take(&mut states);
            let mut epoch = 0;
            for rank in 0..world_size {
                let mut options = LoaderOptions::new(batch_size);
options.shuffle = true.into();
options.seed = seed;
options.on_error = OnError::Replace;
options.in_order = false;
options.max_slip = Some(slip);
options.rank = Some(rank);
options.world_size = Some(world_size);
options.workers = Some(workers);
options.memory = Some(room * batch_size * 9);
                options.timeout = (has_timeout && workers > 0).then_some(Duration::from_secs(600));
                let mut loader = Loader::new(&data, &options)?;
                if !saved.is_empty() {
                    loader.load_state(&State::from_json(&format!("[{}]", saved.join(",")))?)?;
                }
                for batch in loader.iter().take(steps) {
                    let batch = batch?;
                    let images = batch.array("image").unwrap().bytes().chunks(9);
                    for ((&index, &valid), image) in batch.indices.iter().zip(&batch.valid).zip(images) {
                        let sample = data.sample(index, seed, 0)?;
                        prop_assert_eq!(image, sample.get("image").and_then(Value::as_array).unwrap().bytes());
                        seen.extend(valid.then_some(index));
                    }
                }
                let stats = loader.stats();
                prop_assert!(stats.memory.peak <= stats.memory.budget, "{stats:?}");
                states.push(loader.state().to_json());
epoch = loader.epoch();
errors += stats.errors;
            }
            if epoch == 1 {
                break;
            }
        }
        seen.sort_unstable();
        prop_assert!(seen.into_iter().eq((0..count as u64).filter(|index| index % 13 != 12)));
        prop_assert_eq!(errors, count as u64 / 13);
    }
}
