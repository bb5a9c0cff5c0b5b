//! One picture gives the same upright pixels, however it was saved.

use crate::{Limits, distance, files, image};

/// What the lossy codecs lose of these pictures, in the mean.
const CODEC_LOSS: f64 = 1.5;

#[test]
fn every_format_variety_and_orientation_gives_the_same_picture() {
    let mut wrong = Vec::new();
    for group in
        ["colour", "palette", "565", "grey", "scan", "fading", "holed", "sticker", "white-logo"]
    {
        for (name, file) in files(group) {
            let found = image(&file, &Limits::default()).map(|found| distance(&found, group));
            println!("{name}: {found:?}");
            match found {
                Ok((_, 0)) => {}
                Ok((mean, _)) if name.contains("lossy") && mean < CODEC_LOSS => {}
                _ => wrong.push((name, found)),
            }
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn bytes_after_the_end_are_ignored() {
    for (name, file) in files("colour").into_iter().filter(|(name, _)| !name.contains("turned")) {
        let padded = [&file[..], b"\r\n\0\0trailer"].concat();
        let [plain, padded] = [file, padded].map(|file| image(&file, &Limits::default()));
        assert!(plain.unwrap().data() == padded.unwrap().data(), "{name}");
    }
}
