//! Images and sounds.

use feedline::Column;
use feedline_core::seed::{Rng, hash_bytes};
use feedline_jpeg::{Damage, Decoder, Jpeg, Region};
use serde_json::json;

const MAX_PIXELS: usize = 1 << 16;

type Decoded = Result<(Vec<[u8; 4]>, Option<Vec<u8>>), Damage>;

fn decode(with: &mut Decoder, jpeg: &Jpeg<'_>, region: &Region, index: Option<&[u8]>) -> Decoded {
    let mut pixels = vec![[0; 4]; region.rows.len() * region.columns.len()];
    let index = with.decode(jpeg, region, index)?.map(Vec::from);
    with.write(jpeg, region, &mut pixels);
    Ok((pixels, index))
}

/// Neither the pixels nor the outcome may depend on the region, the index or the CPU.
pub fn jpeg(choice: usize, file: &[u8]) {
    let Some(jpeg) = Jpeg::open(file) else { return };
    let height = jpeg.height();
    let width = jpeg.width();
    let mut rng = Rng::new(choice as u64);
    let mut within = |len: usize| {
        let start = rng.below(len as u64) as usize;
        start..start + 1 + rng.below((len - start).min(64) as u64) as usize
    };
    let region = Region { rows: within(height), columns: within(width) };
    let mut decoder = Decoder::default();
    let part = decode(&mut decoder, &jpeg, &region, None);
    if let Ok((pixels, Some(index))) = &part {
        assert_eq!(decode(&mut decoder, &jpeg, &region, Some(index)), Ok((pixels.clone(), None)));
        let mut wrong = index.clone();
        let mut rng = Rng::new(hash_bytes(file));
        for _ in 0..=choice % 8 {
            wrong[rng.below(index.len() as u64) as usize] = rng.below(256) as u8;
        }
        let _ = decode(&mut decoder, &jpeg, &region, Some(&wrong));
    }
    if height * width <= MAX_PIXELS {
        decoder.instructions = feedline_jpeg::Instructions::Portable;
        let whole =
            decode(&mut decoder, &jpeg, &Region { rows: 0..height, columns: 0..width }, None);
        let cut = whole.map(|(pixels, index)| {
            let rows = pixels.chunks(width).take(region.rows.end).skip(region.rows.start);
            (rows.flat_map(|row| &row[region.columns.clone()]).copied().collect(), index)
        });
        assert_eq!(part, cut);
    }
}

/// The code around the libraries' decoders: markers, EXIF, palettes, rare TIFFs, and containers.
pub fn media(choice: usize, file: &[u8]) {
    let image = |mode: &str, turns: bool| {
        let params =
            json!({"mode": mode, "apply_exif_orientation": turns, "max_pixels": MAX_PIXELS});
        ("DecodeImage", params)
    };
    let steps = match choice % 6 {
        0 => vec![image("RGB", false), ("CenterCrop", json!({"size": 5}))],
        1 => vec![image("RGB", true)],
        2 => vec![image("GRAY", false)],
        3 => vec![image("INDEX", true)],
        4 => vec![("DecodeAudio", json!({}))],
        _ => vec![("DecodeAudio", json!({"mono": false}))],
    };
    let steps = steps.into_iter().map(|(name, params)| {
        feedline_ops::registry::make(name, serde_json::from_value(params).unwrap()).unwrap()
    });
    let data = feedline::from_arrays([("file", Column::Bytes(vec![file.into()]))]).unwrap();
    let _ = data.map(steps).unwrap().sample(0, 0, 0);
}
