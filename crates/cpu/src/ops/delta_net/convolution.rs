//! The causal convolution before the recurrence.

use std::ops::Range;

use ninfer_program::{DeltaNet, limits};

use super::channels;
use crate::memory::prefetch_past;
use crate::simd::{LANES, Math, Simd, kernel};
use crate::table::{Output, Table};

/// Convolves one head's channels over a span's `rows`, and scales a query or key to its length.
///
/// # Safety
/// No other thread may be using those rows and channels of `to`.
pub(super) unsafe fn convolve<S: Simd>(
    s: S,
    op: &DeltaNet,
    head: usize,
    history: &mut [f32],
    qkv: Table<'_>,
    rows: Range<usize>,
    to: &Output<'_>,
) {
    let (channels, past) = (channels(op, head), op.taps() - 1);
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
        for row in rows.clone() {
            // SAFETY: the caller has this part alone.
            let out = unsafe { to.part(row, channels.clone()) };
            // Rows lie too far apart for the processor to see a stream.
            prefetch_past(&qkv.row(rows.end.min(row + 4) - 1)[channels.clone()], 0);
            prefetch_past(out, 3 * to.row_bytes());
            taps[past].1 = &qkv.row(row)[channels.clone()];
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
        let fresh = rows.len().min(past);
        history.copy_within(fresh * width.., 0);
        let places = history[(past - fresh) * width..].chunks_exact_mut(width);
        for (place, row) in places.zip(rows.end - fresh..) {
            place.copy_from_slice(&qkv.row(row)[channels.clone()]);
        }
    });
}
