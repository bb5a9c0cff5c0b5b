//! Clips give their colours, their orientation, and the frames that were asked for.

use ninfer_media::Video;
use ninfer_picture::Rgb;

use crate::{Limits, SIZE, distance, files, read, video};

/// What the codecs lose of the picture, in the mean.
const CODEC_LOSS: f64 = 2.0;
const COUNTED: usize = 40;

/// The number of a frame of a counter.
fn number(frame: &Rgb) -> usize {
    ((f32::from(frame.data()[0]) - 20.0) / 5.0).round() as usize
}

#[test]
fn every_codec_colour_space_and_turn_gives_the_same_picture() {
    let mut wrong = Vec::new();
    for (name, file) in files("clips") {
        let clip = Video::open(&file, &Limits::default()).unwrap().clip();
        let count = if name.contains("one-frame") { 1 } else { 3 };
        assert_eq!((clip.size, clip.frames, clip.rate), (SIZE, count, 10.0), "{name}");
        let frames = video(&file, &Limits::default(), 1).unwrap();
        let worst = frames.iter().map(|frame| distance(frame, "colour").0).fold(0.0, f64::max);
        println!("{name}: {worst}");
        if worst >= CODEC_LOSS {
            wrong.push((name, worst));
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn sampling_finds_its_frames_across_key_frames_and_reordering() {
    for (name, file) in files("counters") {
        for stride in [1, 3, 11, 13, 25, 39] {
            let frames = video(&file, &Limits::default(), stride).unwrap();
            let found: Vec<_> = frames.iter().map(number).collect();
            assert_eq!(found, Vec::from_iter((0..COUNTED).step_by(stride)), "{name}");
        }
    }
}

#[test]
fn a_clip_that_is_shorter_than_its_header_says_gives_what_decodes() {
    for name in ["h264.mp4", "h264.mkv", "vp9.webm"] {
        let file = read(&format!("counters/{name}"));
        let frames = video(&file[..file.len() - 250], &Limits::default(), 1).unwrap();
        let found: Vec<_> = frames.iter().map(number).collect();
        assert!((12..COUNTED).contains(&found.len()), "{name}: {found:?}");
        assert!(found.is_sorted() && found[0] == 0, "{name}: {found:?}");
    }
}
