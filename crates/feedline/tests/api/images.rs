use std::path::Path;
use std::process::Command;

use feedline::{Batch, Column, Error, Loader, LoaderOptions, Step, ops, recipes};
use feedline_core::seed::{combine, hash_bytes};
use image::{Rgb, RgbImage};

fn write_folder(root: &Path) {
    for number in 0..6u8 {
        let folder = root.join(["a", "b"][usize::from(number % 2)]);
        std::fs::create_dir_all(&folder).unwrap();
        let image = RgbImage::from_pixel(30 + u32::from(number), 20, Rgb([40 * number, 0, 255]));
        image.save(folder.join(format!("{number}.png"))).unwrap();
    }
}

#[test]
fn the_training_recipe_runs_on_a_folder() {
    let root = tempfile::tempdir().unwrap();
    write_folder(root.path());
    let data = feedline::open(root.path()).unwrap().map(recipes::imagenet_train(8)).unwrap();
    assert_eq!(data.classes().unwrap(), ["a", "b"]);
    let mut loader = Loader::new(&data, &LoaderOptions::new(4)).unwrap();
    let batches: Vec<Batch> = loader.iter().collect::<Result<_, _>>().unwrap();
    let images = batches[1].array("image").unwrap();
    let labels = batches[1].array("label").unwrap();
    assert_eq!(images.shape(), [2, 3, 8, 8]);
    assert_eq!(labels.as_slice::<i64>().unwrap(), [1, 1]);
    // The first is b/3.png, whose red is 120 everywhere.
    let red = (120.0 / 255.0 - 0.485) / 0.229;
    assert!(images.as_slice::<f32>().unwrap()[..64].iter().all(|value| (value - red).abs() < 1e-6));
}

#[test]
fn wrong_ops_and_bad_files_are_errors() {
    let root = tempfile::tempdir().unwrap();
    write_folder(root.path());
    std::fs::write(root.path().join("b/1.png"), "no picture").unwrap();
    let data = feedline::open(root.path()).unwrap();
    let zero = data.map([ops::DecodeImage::new().into(), ops::Resize::new(0).into()]);
    assert!(matches!(zero, Err(Error::Argument(message)) if message.starts_with("Resize: size")));

    let data = data.map(recipes::imagenet_eval(8)).unwrap();
    let mut loader = Loader::new(&data, &LoaderOptions::new(2)).unwrap();
    let results: Vec<_> = loader.iter().collect();
    let [Ok(_), Err(Error::Sample(error))] = &results[..] else { panic!("{results:?}") };
    assert_eq!((error.key.as_str(), error.op.as_str()), ("b/1.png", "DecodeImage"));
}

#[test]
fn the_binary_inspects_a_folder() {
    let root = tempfile::tempdir().unwrap();
    write_folder(root.path());
    let mut command = Command::new(env!("CARGO_BIN_EXE_feedline"));
    let output = command.arg("inspect").arg(root.path()).output().unwrap();
    assert!(output.status.success());
    assert!(String::from_utf8_lossy(&output.stdout).contains("samples  6"));
}

/// The same hashes on every CPU are what makes a run reproducible elsewhere.
#[test]
fn pixels_are_the_same_on_every_cpu() {
    let jpegs: [&[u8]; 4] = [
        include_bytes!("jpeg/444.jpg"),
        include_bytes!("jpeg/422.jpg"),
        include_bytes!("jpeg/420-progressive.jpg"),
        include_bytes!("jpeg/grey.jpg"),
    ];
    let files = feedline::from_arrays([("image", Column::Bytes(jpegs.map(Vec::from).into()))]);
    let files = files.unwrap().select((0..64).map(|row| row % 4)).unwrap();
    let grey_halves: Vec<Step> = vec![
        ops::DecodeImage::new().mode(ops::ColorMode::Gray).into(),
        ops::RandomResizedCrop::new([90, 21]).into(),
        ops::RandomCrop::new(20).padding(4).padding_mode(ops::PaddingMode::Reflect).into(),
        ops::Normalize::new(0.5, 0.3).dtype(ops::FloatType::Float16).into(),
    ];
    let augmented: Vec<Step> = vec![
        ops::DecodeImage::new().into(),
        ops::Resize::new([30, 35]).interpolation(ops::Interpolation::Bicubic).into(),
        ops::RandAugment::new().interpolation(ops::Interpolation::Bicubic).into(),
        ops::TrivialAugmentWide::new().interpolation(ops::Interpolation::Bilinear).into(),
        ops::ColorJitter::new().hue(0.2).into(),
        ops::GaussianBlur::new(5).into(),
    ];
    let hashes = [recipes::imagenet_train(37), recipes::imagenet_eval(24), grey_halves, augmented]
        .map(|steps| {
            let mut loader =
                Loader::new(&files.map(steps).unwrap(), &LoaderOptions::new(16)).unwrap();
            let each = loader
                .iter()
                .map(|batch| hash_bytes(batch.unwrap().array("image").unwrap().bytes()));
            each.fold(0, combine)
        });
    assert_eq!(
        hashes,
        [17563932693480295890, 16446909411326008397, 11397885882623167817, 4811964150803214293]
    );
}
