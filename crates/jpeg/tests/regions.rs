//! A region's pixels never depend on how it is reached, and corrupt bytes do no harm. The Python
//! tests compare with Pillow.

use feedline_jpeg::Instructions::{self, Avx2, Avx512, Portable};
use feedline_jpeg::{Damage, Decoder, Jpeg, Region};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

const FILES: &[&[u8]] = &[
    include_bytes!("files/444.jpg"),
    include_bytes!("files/422-restarts.jpg"),
    include_bytes!("files/420-optimised.jpg"),
    include_bytes!("files/grey.jpg"),
];
const PROGRESSIVE: &[&[u8]] = &[
    include_bytes!("files/progressive-420.jpg"),
    include_bytes!("files/progressive-444-restarts.jpg"),
];

type Decoded = Result<(Vec<[u8; 4]>, Option<Vec<u8>>), Damage>;

fn decode(
    jpeg: &Jpeg<'_>,
    region: &Region,
    index: Option<&[u8]>,
    instructions: Instructions,
) -> Decoded {
    let mut decoder = Decoder::default();
    let mut pixels = vec![[0; 4]; region.rows.len() * region.columns.len()];
    decoder.instructions = instructions;
    let index = decoder.decode(jpeg, region, index)?.map(Vec::from);
    decoder.write(jpeg, region, &mut pixels);
    Ok((pixels, index))
}

fn region_of(jpeg: &Jpeg<'_>, [a, b, c, d]: [Index; 4]) -> Region {
    let between = |a: Index, b: Index, len| {
        a.index(len).min(b.index(len))..a.index(len).max(b.index(len)) + 1
    };
    Region { rows: between(a, b, jpeg.height()), columns: between(c, d, jpeg.width()) }
}

fn changed(bytes: &[u8], changes: &[(Index, u8)], within: usize) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    let within = within.min(bytes.len());
    changes.iter().for_each(|(at, byte)| bytes[at.index(within)] = *byte);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn pixels_and_damage_depend_on_neither_region_nor_index_nor_cpu(
        file in select([FILES, PROGRESSIVE].concat()),
        changes in prop::collection::vec(any::<(Index, u8)>(), 0..3),
        within in select(&[200, 700, usize::MAX][..]),
        corners: [Index; 4],
    ) {
        let file = changed(file, &changes, within);
        let Some(jpeg) = Jpeg::open(&file).filter(|jpeg| jpeg.height() * jpeg.width() < 1 << 18) else {
            prop_assert!(!changes.is_empty());
            return Ok(());
        };
        let region = region_of(&jpeg, corners);
        let width = jpeg.width();
        let whole = decode(&jpeg, &Region { rows: 0..jpeg.height(), columns: 0..width }, None, Avx512);
        prop_assert!(whole.is_ok() || !changes.is_empty());
        let expected = whole.map(|(pixels, index)| {
            let rows = pixels.chunks(width).take(region.rows.end).skip(region.rows.start);
            (rows.flat_map(|row| row[region.columns.clone()].to_vec()).collect::<Vec<_>>(), index)
        });
        prop_assert_eq!(&decode(&jpeg, &region, None, Avx512), &expected);
        prop_assert_eq!(&decode(&jpeg, &region, None, Portable), &expected);
        prop_assert_eq!(&decode(&jpeg, &region, None, Avx2), &expected);
        if let Ok((pixels, Some(index))) = expected {
            prop_assert_eq!(decode(&jpeg, &region, Some(&index), Avx512), Ok((pixels, None)));
        }
    }

    #[test]
    fn a_decoder_that_stops_early_gives_the_same_pixels_as_its_index_grows(
        file in select([FILES, PROGRESSIVE].concat()),
        regions: [[Index; 4]; 4],
    ) {
        let jpeg = Jpeg::open(file).unwrap();
        let mut decoder = Decoder::default();
        decoder.stops_early = true;
        prop_assert!(decoder.is_complete(&jpeg));
        let mut index = None;
        for region in regions.map(|corners| region_of(&jpeg, corners)) {
            index = decoder.decode(&jpeg, &region, index.as_deref()).unwrap().map(Vec::from).or(index);
            let mut pixels = vec![[0; 4]; region.rows.len() * region.columns.len()];
            decoder.write(&jpeg, &region, &mut pixels);
            prop_assert_eq!(pixels, decode(&jpeg, &region, None, Portable).unwrap().0);
        }
    }

    #[test]
    fn a_damaged_index_does_no_harm_and_one_of_another_length_is_made_again(
        file in select(FILES),
        changes in prop::collection::vec(any::<(Index, u8)>(), 1..30),
        corners: [Index; 4],
    ) {
        let jpeg = Jpeg::open(file).unwrap();
        let region = region_of(&jpeg, corners);
        let expected = decode(&jpeg, &region, None, Avx512);
        let index = expected.clone().unwrap().1.unwrap();
        let damaged = changed(&index, &changes, usize::MAX);
        prop_assert_eq!(decode(&jpeg, &region, Some(&damaged), Avx512), decode(&jpeg, &region, Some(&damaged), Portable));
        prop_assert_eq!(decode(&jpeg, &region, Some(&index[1..]), Avx512), expected);
    }
}

#[test]
fn whole_pixels_need_no_end_marker() {
    for file in FILES {
        let jpeg = Jpeg::open(file).unwrap();
        let region = Region { rows: 0..jpeg.height(), columns: 0..jpeg.width() };
        let expected = decode(&jpeg, &region, None, Avx512).unwrap().0;
        for trailer in [&b""[..], b"\xff", b"a trailer"] {
            let without_marker = [&file[..file.len() - 2], trailer].concat();
            let found = decode(&Jpeg::open(&without_marker).unwrap(), &region, None, Avx512);
            assert_eq!(found.unwrap().0, expected);
        }
    }
}

#[test]
fn a_cut_anywhere_is_found_from_the_first_pixel() {
    for file in FILES {
        for jpeg in (0..file.len() - 2).filter_map(|len| Jpeg::open(&file[..len])) {
            assert!(decode(&jpeg, &Region { rows: 0..1, columns: 0..1 }, None, Avx512).is_err());
        }
    }
}
