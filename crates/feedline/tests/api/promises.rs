use feedline::{
    Array, Batch, Dataset, Error, Last, Loader, LoaderOptions, OnError, State, Value, ops, step_fn,
};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn tiny_images(count: usize) -> Dataset {
    let pixels = (0..count * 16).map(|at| (at * 37 % 251) as u8).collect();
    let images = Array::from_vec(pixels, &[count, 4, 4]).unwrap();
    let data = feedline::from_arrays([("image", images.into())]).unwrap();
    data.map([ops::RandomCrop::new(3).padding(1).into(), ops::Normalize::new(0.0, 1.0).into()])
        .unwrap()
}

fn valid_rows(batch: Batch) -> Vec<(u64, Vec<u8>)> {
    let images = batch.array("image").unwrap().bytes();
    let rows =
        batch.indices.iter().zip(images.chunks(images.len() / batch.rows())).zip(&batch.valid);
    rows.filter(|(_, valid)| **valid).map(|((index, image), _)| (*index, image.to_vec())).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// Each leg is (batch size, world size, workers, batches of memory, steps before it stops).
    #[test]
    fn any_sequence_of_jobs_gives_each_sample_once_bit_for_bit(
        count in 1usize..2000,
        seed: u64,
        by_sample: bool,
        legs in prop::collection::vec((1u64..200, 1u64..4, 0usize..6, 1u64..9, 0usize..9), 0..4),
    ) {
        let mut data = tiny_images(count);
        if by_sample {
            data = data.map([step_fn("same", |sample, _| Ok(sample))])?;
        }
        let mut state = None::<String>;
        let mut rows = Vec::new();
        for (batch_size, world_size, workers, room, steps) in legs.into_iter().chain([(64, 2, 3, 4, usize::MAX)]) {
            let saved = state.take();
            let mut epoch = 0;
            for rank in 0..world_size {
                let mut options = LoaderOptions::new(batch_size);
options.shuffle = true.into();
options.seed = seed;
options.last = Last::Pad;
options.rank = Some(rank);
options.world_size = Some(world_size);
options.workers = Some(workers);
options.memory = Some(room * batch_size * 36);
                let mut loader = Loader::new(&data, &options)?;
                if let Some(saved) = &saved {
                    loader.load_state(&State::from_json(saved)?)?;
                }
                for batch in loader.iter().take(steps) {
                    rows.extend(valid_rows(batch?));
                }
                let memory = loader.stats().memory;
                let ours = loader.state().to_json();
                prop_assert!(memory.peak <= memory.budget, "{memory:?}");
                prop_assert_eq!(&*state.get_or_insert_with(|| ours.clone()), &ours);
                epoch = loader.epoch();
            }
            if epoch == 1 {
                break;
            }
        }
        rows.sort();
        prop_assert_eq!(rows.len(), count);
        for (index, row) in (0..).zip(rows) {
            let sample = data.sample(index, seed, 0)?;
            let image = sample.get("image").and_then(Value::as_array).unwrap();
            prop_assert_eq!(row, (index, image.bytes().to_vec()));
        }
    }
}

#[test]
fn a_panic_is_the_error_of_its_sample() {
    let numbers = Array::from_vec((0..6i64).collect(), &[6]).unwrap();
    let touchy = step_fn("touchy", |sample, _| {
        assert_ne!(
            sample.get("n").and_then(Value::as_array).unwrap().as_slice(),
            Some(&[4i64][..])
        );
        Ok(sample)
    });
    let data = feedline::from_arrays([("n", numbers.into())]).unwrap().map([touchy]).unwrap();
    let mut options = LoaderOptions::new(6);
    let Err(Error::Sample(error)) = Loader::new(&data, &options).unwrap().batch_at(0, 0) else {
        panic!("the panic was lost")
    };
    assert!(error.to_string().starts_with("touchy failed on row 4"), "{error}");

    options.on_error = OnError::Replace;
    let batch = Loader::new(&data, &options).unwrap().batch_at(0, 0).unwrap();
    assert_eq!(batch.valid, [true, true, true, true, false, true]);
}

#[test]
fn a_batch_too_large_to_allocate_is_an_error() {
    let data = feedline::from_arrays([(
        "image",
        Array::from_vec(vec![0u8; 4], &[1, 2, 2]).unwrap().into(),
    )]);
    let data = data.unwrap().map([ops::Resize::new(13_000).into()]).unwrap();
    let mut options = LoaderOptions::new(1 << 28);
    options.last = Last::Pad;
    for workers in [0, 2] {
        options.workers = Some(workers);
        let result = Loader::new(&data, &options).unwrap().batch_at(0, 0);
        assert!(matches!(result, Err(Error::Resources(_))), "{result:?}");
    }
}
