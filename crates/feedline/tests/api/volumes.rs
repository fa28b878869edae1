use feedline::{Array, Loader, LoaderOptions, recipes};
use feedline_core::seed::hash_bytes;

/// Reproducible runs depend on these bits, on every CPU.
#[test]
fn the_unet3d_recipes_are_pinned() {
    let shape = [1, 19, 23, 29];
    let voxels = 19 * 23 * 29;
    let image =
        Array::from_vec((0..voxels).map(|at| (at * 37 % 499) as i16 - 99).collect(), &shape);
    let label = Array::from_vec((0..voxels).map(|at| (at / 700 % 5 / 2) as u8).collect(), &shape);
    let spacing = Array::from_vec(vec![2.5f64, 0.8, 0.9], &[1, 3]);
    let fields = [("image", image), ("label", label), ("spacing", spacing)];
    let data = feedline::from_arrays(fields.map(|(name, array)| (name, array.unwrap().into())));
    let steps = recipes::unet3d_prepare(17).into_iter().chain(recipes::unet3d_train(17));
    let data = data.unwrap().select([0; 50]).unwrap().map(steps).unwrap();
    let batch = Loader::new(&data, &LoaderOptions::new(50)).unwrap().batch_at(0, 0).unwrap();
    assert_eq!(batch.array("image").unwrap().shape(), [50, 1, 17, 17, 17]);
    let hashes = ["image", "label"].map(|name| hash_bytes(batch.array(name).unwrap().bytes()));
    assert_eq!(hashes, [14569834669941527069, 4742866139357205929]);
}
