//! The causal convolution before the recurrence.

use ninfer_program::{DeltaNet, limits};

use super::layout::channels;
use crate::activations::OutputRows;
use crate::memory::prefetch_past;
use crate::simd::{LANES, Math, Simd, kernel};

/// One head's channels of some consecutive tokens.
pub(super) struct ConvInputs<'a> {
    pub(super) values: &'a [f32],
    /// Values from one token to the next.
    pub(super) stride: usize,
    pub(super) width: usize,
    pub(super) tokens: usize,
}

impl<'a> ConvInputs<'a> {
    #[inline(always)]
    pub(super) fn token(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.width]
    }

    /// Moves the first `tokens` into `history`.
    pub(super) fn remember(&self, tokens: usize, history: &mut [f32]) {
        let fresh = tokens.min(history.len() / self.width);
        history.copy_within(fresh * self.width.., 0);
        let places = history.rchunks_exact_mut(self.width).take(fresh);
        for (place, token) in places.zip((0..tokens).rev()) {
            place.copy_from_slice(self.token(token));
        }
    }
}

/// Convolves one head's channels over `inputs`, into the rows of `to` from `first`. A key is then
/// scaled to unit length, and a query to `1 / sqrt(key_dim)`. `history` is left alone.
///
/// # Safety
/// No other thread may be using those rows and channels of `to`.
pub(super) unsafe fn convolve<S: Simd>(
    s: S,
    op: &DeltaNet,
    head: usize,
    history: &[f32],
    inputs: &ConvInputs<'_>,
    to: &OutputRows<'_>,
    first: usize,
) {
    let channels = channels(op, head);
    let past = op.taps() - 1;
    let width = channels.len();
    kernel!(s, {
        // Each tap's weights, and its input for the row at hand.
        let mut taps: [(&[f32], &[f32]); limits::CONV_TAPS] = Default::default();
        let taps = &mut taps[..=past];
        for (tap, (weights, input)) in taps.iter_mut().enumerate() {
            *weights = &op.convolution[tap * op.channels()..][channels.clone()];
            if tap < past {
                *input = &history[tap * width..][..width];
            }
        }
        for token in 0..inputs.tokens {
            // SAFETY: the caller has this part alone.
            let out = unsafe { to.part(first + token, channels.clone()) };
            // Rows lie too far apart for the processor to see a stream.
            prefetch_past(inputs.token(inputs.tokens.min(token + 4) - 1), 0);
            prefetch_past(out, 3 * to.row_bytes());
            taps[past].1 = inputs.token(token);
            let mut squares = s.zero();
            for at in (0..width).step_by(LANES) {
                let mut sum = s.zero();
                for (weights, input) in &*taps {
                    sum = s.fma(s.read(weights, at), s.read(input, at), sum);
                }
                let value = s.silu(sum);
                squares = s.fma(value, value, squares);
                s.write(out, at, value);
            }
            if head < 2 * op.key_heads {
                let query = if head < op.key_heads { width as f32 } else { 1.0 };
                let square = (s.total(squares) + DeltaNet::LENGTH_EPSILON) * query;
                s.scale(out, square.sqrt().recip());
            }
            for tap in 0..past {
                taps[tap].1 = taps[tap + 1].1;
            }
        }
    });
}
