//! Finds out whether Windows has silently put some of the card's memory in the host's.
//!
//! It times copies out of every allocation. A step would show the same, but a step is also slow
//! when the model is small or has weights on the host.

use std::sync::Arc;

use super::MIB;
use crate::CudaError;
use crate::driver::{CudaContext, CudaEvent, CudaStream, DeviceMemory, MemoryManager, Ptr};

/// Timed apart, so that a little paged memory is not lost in the average.
const PIECE_BYTES: usize = 256 << 20;
/// The time of a smaller piece is mostly overhead.
const LEAST_PIECE_BYTES: usize = 64 << 20;
/// The buffer that pieces are copied to. Every footprint has room for it.
pub(crate) const SINK_BYTES: usize = 32 << 20;
/// A copy within the card reads at about 0.4 of its bandwidth, and one over the bus at under 0.1.
const SLOW_SHARE: f64 = 0.125;
/// Another program or an idle clock can slow a piece too, so the slowest few are timed again.
const RETRIES: usize = 2;
const RETRIED_PIECES: usize = 4;

/// A start and a length in bytes.
type Piece = (Ptr, usize);

fn pieces(allocations: &[Piece]) -> Vec<Piece> {
    let cut = |&(start, bytes): &Piece| {
        let piece = move |at| (start.offset(at), PIECE_BYTES.min(bytes - at));
        (0..bytes).step_by(PIECE_BYTES).map(piece)
    };
    allocations.iter().flat_map(cut).filter(|&(_, bytes)| bytes >= LEAST_PIECE_BYTES).collect()
}

/// The lowest rate among the pieces that are slow every time. `time` gives each piece's rate in
/// bytes a second, which is also the unit of the card's `bandwidth`.
fn paged_rate<E>(
    mut suspects: Vec<Piece>,
    bandwidth: f64,
    mut time: impl FnMut(&[Piece]) -> Result<Vec<f64>, E>,
) -> Result<Option<f64>, E> {
    let mut slow = Vec::new();
    for _ in 0..=RETRIES {
        slow = time(&suspects)?.into_iter().zip(suspects).collect();
        slow.retain(|&(rate, _)| rate < SLOW_SHARE * bandwidth);
        if slow.is_empty() {
            break;
        }
        slow.sort_by(|(a, _), (b, _)| f64::total_cmp(a, b));
        suspects = slow.iter().take(RETRIED_PIECES).map(|&(_, piece)| piece).collect();
    }
    Ok(slow.into_iter().map(|(rate, _)| rate).reduce(f64::min))
}

fn time_copies(stream: &CudaStream, sink: Ptr, pieces: &[Piece]) -> Result<Vec<f64>, CudaError> {
    let mut events = vec![CudaEvent::record(stream)?];
    for &(start, bytes) in pieces {
        for at in (0..bytes).step_by(SINK_BYTES) {
            stream.copy(sink, start.offset(at), SINK_BYTES.min(bytes - at))?;
        }
        events.push(CudaEvent::record(stream)?);
    }
    stream.wait()?;
    let mut rates = Vec::new();
    for (&(_, bytes), ends) in pieces.iter().zip(events.windows(2)) {
        rates.push(1e3 * bytes as f64 / f64::from(ends[1].milliseconds_since(&ends[0])?));
    }
    Ok(rates)
}

fn warning(card: &str, manager: MemoryManager, rate: f64, bandwidth: f64) -> String {
    // WSL does not heed the setting.
    let setting = if manager == MemoryManager::Windows {
        ". To get an error in place of this, set \"CUDA - Sysmem Fallback Policy\" to \"Prefer No \
         Sysmem Fallback\" in the NVIDIA Control Panel"
    } else {
        ""
    };
    format!(
        "part of the model reads at {:.0} GB/s on the {card}, whose memory does {:.0}. Windows has \
         probably moved it to system memory, which makes replies many times slower. Close other \
         programs that use the card, or give a lower --gpu-memory{setting}",
        rate / 1e9,
        bandwidth / 1e9
    )
}

/// Reads all that the process holds of the card, since one load can push out an earlier one. If some
/// of it is paged, this returns a warning with the remedy.
pub(crate) fn check_paging(
    context: &Arc<CudaContext>,
    card: &str,
) -> Result<Option<String>, CudaError> {
    let account = &context.account;
    // Other systems never page, so there the rates are only for the debug log.
    let is_wanted = account.manager.pages() || tracing::enabled!(tracing::Level::DEBUG);
    if !is_wanted || pieces(&account.allocations()).is_empty() {
        return Ok(None);
    }
    let sink = match DeviceMemory::new(context, SINK_BYTES) {
        // A driver that refuses memory does not page it.
        Err(CudaError::OutOfMemory { .. }) => return Ok(None),
        sink => sink?,
    };
    // No allocation can be freed while this is held. It is dropped after the stream and before `sink`.
    let allocations = account.allocations();
    let stream = CudaStream::new(context)?;
    let time = |pieces: &[Piece]| {
        let rates = time_copies(&stream, sink.start, pieces)?;
        tracing::debug!(
            "{} MiB of the {card} were copied at {:.0} GB/s or more; its bandwidth is {:.0}",
            pieces.iter().map(|&(_, bytes)| bytes as u64).sum::<u64>() / MIB,
            rates.iter().copied().fold(f64::INFINITY, f64::min) / 1e9,
            account.bandwidth / 1e9
        );
        Ok::<_, CudaError>(rates)
    };
    let rate = paged_rate(pieces(&allocations), account.bandwidth, time)?;
    let rate = rate.filter(|_| account.manager.pages());
    Ok(rate.map(|rate| warning(card, account.manager, rate, account.bandwidth)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_stay_within_their_allocations_and_small_ones_are_left_out() {
        let found = pieces(&[(Ptr(0), 600 << 20), (Ptr(1 << 40), 63 << 20)]);
        let expected = [(0, 256), (256, 256), (512, 88)];
        assert_eq!(found, expected.map(|(at, mib)| (Ptr(at << 20), mib << 20)));
    }

    /// Of 40 pieces on a card whose bandwidth is 1,000. `rate` is given the round and the piece.
    fn verdict(rate: impl Fn(usize, u64) -> f64) -> (Option<f64>, usize) {
        let (mut round, mut timed) = (0, 0);
        let time = |pieces: &[Piece]| {
            let rates = pieces.iter().map(|(start, _)| rate(round, start.0)).collect();
            round += 1;
            timed += pieces.len();
            Ok::<_, ()>(rates)
        };
        (paged_rate((0..40).map(|n| (Ptr(n), 1)).collect(), 1000.0, time).unwrap(), timed)
    }

    #[test]
    fn only_a_piece_that_is_always_slow_counts_as_paged() {
        assert_eq!(verdict(|_, _| 350.0), (None, 40));
        // The clocks were idle at first.
        assert_eq!(verdict(|round, _| if round == 0 { 20.0 } else { 400.0 }), (None, 44));
        assert_eq!(verdict(|_, piece| if piece == 17 { 25.0 } else { 400.0 }), (Some(25.0), 42));
        assert_eq!(verdict(|_, _| 12.0), (Some(12.0), 48));
        // Idle clocks hide no piece that is paged as well.
        let idle_and_paged = |round, piece| match (round, piece) {
            (_, 17) => 25.0,
            (0, _) => 100.0,
            _ => 400.0,
        };
        assert_eq!(verdict(idle_and_paged), (Some(25.0), 45));
    }
}
