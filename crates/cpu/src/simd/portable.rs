//! Plain arrays, which the compiler vectorises as far as the target's baseline allows.

use std::array::from_fn;

use super::{LANES, Lanes, Simd, Words};

#[derive(Clone, Copy)]
pub(crate) struct Portable;

/// Implements methods that work on each lane alone.
macro_rules! lanewise {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty = |$lane:pat_param| $value:expr;)*) => {$(
        #[inline]
        fn $name(self, $($argument: $kind),*) -> $result {
            from_fn(|$lane| $value)
        }
    )*};
}

/// A finite half-precision value.
#[inline]
fn from_f16(bits: u16) -> f32 {
    // Shifted under single precision's fields, the value is too small by the exponents' biases.
    let moved = (i32::from(bits as i16) << 13) as u32 & 0x8fff_e000;
    f32::from_bits(moved) * f32::from_bits((127 + 112) << 23)
}

impl Simd for Portable {
    type F = Lanes;
    type I = Words;

    const TILE_VECTORS: usize = 1;
    const INTEGER_ROWS: usize = 2;
    const FLOAT_ROWS: usize = 2;
    const UNROLLED: bool = false;

    #[inline(never)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    #[inline]
    fn store(self, to: &mut Lanes, value: Lanes) {
        *to = value;
    }

    #[inline]
    fn total(self, value: Lanes) -> f32 {
        value.into_iter().sum()
    }

    #[inline]
    fn largest(self, value: Lanes) -> f32 {
        value.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline]
    fn narrow(self, to: &mut [u8; LANES], value: Lanes) {
        *to = value.map(|value| value as i8 as u8);
    }

    /// In 16-bit lanes, which every baseline can multiply.
    #[inline]
    fn dot_bytes(self, sums: Words, weights: Words, inputs: Words) -> Words {
        let [a, b] = [weights, inputs].map(bytemuck::cast::<_, [i16; 2 * LANES]>);
        let low = |pair: i16| pair << 8 >> 8;
        let pairs: [i16; 2 * LANES] = from_fn(|i| {
            low(a[i]).wrapping_mul(low(b[i])).wrapping_add((a[i] >> 8).wrapping_mul(b[i] >> 8))
        });
        let pairs: [i32; LANES] = bytemuck::cast(pairs);
        from_fn(|i| sums[i].wrapping_add_signed((pairs[i] << 16 >> 16) + (pairs[i] >> 16)))
    }

    lanewise! {
        splat(value: f32) -> Lanes = |_| value;
        load(from: &Lanes) -> Lanes = |i| from[i];
        add(a: Lanes, b: Lanes) -> Lanes = |i| a[i] + b[i];
        sub(a: Lanes, b: Lanes) -> Lanes = |i| a[i] - b[i];
        mul(a: Lanes, b: Lanes) -> Lanes = |i| a[i] * b[i];
        div(a: Lanes, b: Lanes) -> Lanes = |i| a[i] / b[i];
        fma(a: Lanes, b: Lanes, c: Lanes) -> Lanes = |i| a[i] * b[i] + c[i];
        max(a: Lanes, b: Lanes) -> Lanes = |i| if a[i] > b[i] { a[i] } else { b[i] };
        min(a: Lanes, b: Lanes) -> Lanes = |i| if a[i] < b[i] { a[i] } else { b[i] };

        bits(value: Lanes) -> Words = |i| value[i].to_bits();
        with_bits(bits: Words) -> Lanes = |i| f32::from_bits(bits[i]);
        convert(words: Words) -> Lanes = |i| words[i] as i32 as f32;
        load_f16(from: &[u16; LANES]) -> Lanes = |i| from_f16(from[i]);
        load_i8(from: &[u8; LANES]) -> Words = |i| from[i] as i8 as u32;
        load_e4m3(from: &[u8; LANES]) -> Lanes = |i| from_f16((from[i] as i8 as u16) << 7 & !0x4000);

        splat_word(word: u32) -> Words = |_| word;
        add_words(a: Words, b: Words) -> Words = |i| a[i].wrapping_add(b[i]);
        and(a: Words, b: Words) -> Words = |i| a[i] & b[i];
        or(a: Words, b: Words) -> Words = |i| a[i] | b[i];
        shl(words: Words, count: u32) -> Words = |i| words[i] << count;
        shr(words: Words, count: u32) -> Words = |i| words[i] >> count;
        look_up(table: &[u8; 16], bytes: Words) -> Words =
            |i| u32::from_ne_bytes(bytes[i].to_ne_bytes().map(|byte| table[usize::from(byte & 15)]));
    }
}
