//! Runs the ImageNet training recipe over an image folder, with no Python.
//!
//!     cargo run --release -p feedline --example image_recipe -- FOLDER

use std::process::ExitCode;

use feedline::{Loader, LoaderOptions, recipes};

fn main() -> ExitCode {
    let Some(folder) = std::env::args().nth(1) else {
        eprintln!("usage: image_recipe FOLDER");
        return ExitCode::from(2);
    };
    match run(&folder) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(folder: &str) -> feedline::Result<()> {
    let data = feedline::open(folder)?.map(recipes::imagenet_train(224))?;
    let mut options = LoaderOptions::new(64);
    options.shuffle = true.into();
    let mut loader = Loader::new(&data, &options)?;

    for epoch in 0..3 {
        let mut samples = 0;
        let mut first_pixels = 0.0;
        for batch in &mut loader {
            let batch = batch?;
            let images = batch.array("image").and_then(|images| images.as_slice::<f32>());
            let images = images.expect("the recipe gives float32 images of one size");
            samples += batch.rows();
            first_pixels += images.iter().step_by(3 * 224 * 224).sum::<f32>();
        }
        let mean = first_pixels / samples as f32;
        println!("epoch {epoch}: {samples} samples, whose first pixels average {mean:.3}");
    }
    println!("{}", loader.explain());
    Ok(())
}
