//! From other RGB spaces, such as Display P3 and Adobe RGB, to sRGB.

use std::sync::LazyLock;

use qcms::{DataType, Intent, Profile, Transform};

/// H.273's number for the sRGB curve.
const SRGB_TRANSFER: u8 = 13;
/// The many profiles that mean sRGB differ from ours by no more than this.
const SAME_WITHIN: u8 = 2;

static SRGB: LazyLock<Box<Profile>> = LazyLock::new(|| {
    let mut profile = Profile::new_sRGB();
    profile.precache_output_transform();
    profile
});

pub(super) struct Gamut(Transform);

impl Gamut {
    /// `None` for a profile that is sRGB, not RGB, or unreadable.
    pub(super) fn from_profile(icc: &[u8]) -> Option<Self> {
        if icc.get(16..20)? != b"RGB " {
            return None;
        }
        Self::new(&*Profile::new_from_slice(icc, false)?).filter(Self::changes_colours)
    }

    /// `None` unless they are the wide primaries of BT.2020 or P3.
    pub(super) fn from_primaries(primaries: u32) -> Option<Self> {
        let primaries = matches!(primaries, 9 | 11 | 12).then_some(primaries as u8)?;
        Self::new(&*Profile::new_cicp(primaries.into(), SRGB_TRANSFER.into())?)
    }

    fn new(source: &Profile) -> Option<Self> {
        Transform::new(source, &SRGB, DataType::RGB8, Intent::Perceptual).map(Self)
    }

    fn changes_colours(&self) -> bool {
        // Fully saturated colours would clip to themselves, so the probes stay inside the cube.
        const LEVELS: [u8; 4] = [48, 96, 160, 224];
        let probe = |n: usize| [LEVELS[n % 4], LEVELS[n / 4 % 4], LEVELS[n / 16]];
        let before: Vec<u8> = (0..64).flat_map(probe).collect();
        let mut after = before.clone();
        self.to_srgb(&mut after);
        before.iter().zip(after).any(|(before, after)| before.abs_diff(after) > SAME_WITHIN)
    }

    pub(super) fn to_srgb(&self, pixels: &mut [u8]) {
        self.0.apply(pixels);
    }
}
