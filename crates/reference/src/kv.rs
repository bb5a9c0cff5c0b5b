//! What a head becomes when it is stored in the KV cache and read back.

use half::{bf16, f16};
use ninfer_program::KvFormat;
use ninfer_weights::minifloat::{
    E2M1_MAX, E4M3_MAX, decode_e2m1, decode_e4m3, encode_e2m1, encode_e4m3,
};

pub(crate) fn as_stored(head: &[f32], format: KvFormat) -> Vec<f32> {
    let half = |x: f32| f16::from_f32(x.min(f16::MAX.to_f32())).to_f32();
    let int8 = |x: f32| x.round_ties_even().clamp(-127.0, 127.0);
    let e4m3 = |x| decode_e4m3(encode_e4m3(x));
    let e2m1 = |x| decode_e2m1(encode_e2m1(x));
    let store = |group: &[f32]| match format {
        KvFormat::Bf16 => group.iter().map(|&x| bf16::from_f32(x).to_f32()).collect(),
        KvFormat::Int8 => quantise(group, 127.0, half, int8),
        KvFormat::Fp8 => quantise(group, E4M3_MAX, half, e4m3),
        KvFormat::Nvfp4 => quantise(group, E2M1_MAX, e4m3, e2m1),
    };
    head.chunks(format.group()).flat_map(store).collect()
}

fn quantise(
    group: &[f32],
    top_level: f32,
    round_scale: impl Fn(f32) -> f32,
    round_level: impl Fn(f32) -> f32,
) -> Vec<f32> {
    let largest = group.iter().fold(0.0, |largest, x| x.abs().max(largest));
    let scale = round_scale(largest / top_level);
    group.iter().map(|x| if scale == 0.0 { 0.0 } else { round_level(x / scale) * scale }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_format_rounds_to_its_own_grid() {
        assert_eq!(as_stored(&[1.0 + 1.0 / 256.0, 1.01], KvFormat::Bf16), [1.0, 1.0 + 1.0 / 128.0]);
        assert_eq!(as_stored(&[-254.0, 5.0, 7.0], KvFormat::Int8), [-254.0, 4.0, 8.0]);
        assert_eq!(as_stored(&[224.0, 8.4, -9.5], KvFormat::Fp8), [224.0, 8.0, -10.0]);
        assert_eq!(as_stored(&[12.0, 5.0, -7.2, 0.4], KvFormat::Nvfp4), [12.0, 4.0, -8.0, 0.0]);
    }

    #[test]
    fn a_short_last_group_has_its_own_scale_and_zeros_stay_zeros() {
        let head = [[0.0; 16].as_slice(), &[6.0; 16], &[0.375, 0.13]].concat();
        let stored = as_stored(&head, KvFormat::Nvfp4);
        assert_eq!(stored[..32], head[..32]);
        assert_eq!(stored[32..], [0.375, 0.125]);
    }
}
