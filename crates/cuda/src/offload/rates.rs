//! How fast the link uploads weights, and how fast the processor computes with them.

use std::time::Instant;
use std::{env, iter};

use super::Processor;
use super::records::Records;
use super::staging::Staging;
use crate::CudaError;

/// An upload this large reaches the link's full rate.
const PROBE_BYTES: usize = 32 << 20;
/// The rows in the larger of the two products that are timed.
pub(super) const PROBE_ROWS: usize = 8;
/// Each timing is the best of this many, since the first wakes the threads.
const ATTEMPTS: usize = 5;

/// Rates to assume for offloaded weights, in place of those that loading measures.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OffloadRates {
    /// Of uploads, in GB/s.
    pub link: f64,
    /// Of the weights that the processor gets through for one token, in GB/s.
    pub processor: f64,
}

impl OffloadRates {
    /// Those of `NINFER_CUDA_RATES=LINK,PROCESSOR`, if it is set.
    pub(crate) fn from_environment() -> Result<Option<Self>, CudaError> {
        let Some(text) = env::var_os("NINFER_CUDA_RATES").filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        let rates = text.to_str().and_then(Self::parse);
        rates.map(Some).ok_or(CudaError::Rates)
    }

    fn parse(text: &str) -> Option<Self> {
        let rate =
            |text: &str| text.trim().parse().ok().filter(|it: &f64| it.is_normal() && *it > 0.0);
        let (link, processor) = text.split_once(',')?;
        Some(Self { link: rate(link)?, processor: rate(processor)? })
    }
}

/// Seconds for each byte of weights.
#[derive(Clone, Copy, Debug)]
pub(super) struct Costs {
    pub(super) pinned_upload: f64,
    pub(super) pageable_upload: f64,
    /// On the processor, for one row.
    pub(super) first_row: f64,
    pub(super) further_row: f64,
}

impl From<OffloadRates> for Costs {
    fn from(OffloadRates { link, processor }: OffloadRates) -> Self {
        let upload = 1e-9 / link;
        let first_row = 1e-9 / processor;
        let further_row = first_row / PROBE_ROWS as f64;
        Self { pinned_upload: upload, pageable_upload: upload, first_row, further_row }
    }
}

impl Costs {
    /// Times the real weights. `compute` takes the number of a call and of rows, has the processor use
    /// weights that the call before did not, and returns their size.
    pub(super) fn measure<'a>(
        mut records: impl Iterator<Item = &'a Records> + Clone,
        staging: &mut Staging,
        processor: &mut Processor,
        mut compute: impl FnMut(&mut Processor, usize, usize) -> Result<usize, CudaError>,
    ) -> Result<Self, CudaError> {
        let mut upload = |records: Option<&Records>| {
            let Some(records) = records else { return Ok(f64::INFINITY) };
            let bytes = PROBE_BYTES.min(staging.bytes).min(records.host_bytes());
            best_cost(|_| {
                staging.upload(records, iter::once(0..bytes), &mut *processor.workers)?;
                staging.wait().map(|()| bytes)
            })
        };
        let pinned_upload = upload(records.clone().find(|records| records.is_pinned()))?;
        let pageable_upload = upload(records.find(|records| !records.is_pinned()))?;
        let first_row = best_cost(|attempt| compute(processor, attempt, 1))?;
        let several = best_cost(|attempt| compute(processor, ATTEMPTS + attempt, PROBE_ROWS))?;
        // Where memory hides the arithmetic of a few rows, it will not hide that of many.
        let further_row = (several - first_row).max(first_row / 4.0) / (PROBE_ROWS - 1) as f64;
        let [pinned, pageable, processor] =
            [pinned_upload, pageable_upload, first_row].map(|cost| 1e-9 / cost);
        tracing::debug!(
            "GB/s of weights: {pinned:.1} uploaded from pinned memory, {pageable:.1} from pageable, \
             {processor:.1} on the processor, and {:.1} for each further token",
            1e-9 / further_row
        );
        Ok(Self { pinned_upload, pageable_upload, first_row, further_row })
    }

    pub(super) fn upload(&self, is_pinned: bool) -> f64 {
        if is_pinned { self.pinned_upload } else { self.pageable_upload }
    }

    pub(super) fn compute(&self, rows: usize) -> f64 {
        self.first_row + (rows - 1) as f64 * self.further_row
    }
}

fn best_cost(mut work: impl FnMut(usize) -> Result<usize, CudaError>) -> Result<f64, CudaError> {
    let mut best = f64::INFINITY;
    for attempt in 0..ATTEMPTS {
        let began = Instant::now();
        let bytes = work(attempt)?;
        best = best.min(began.elapsed().as_secs_f64() / bytes as f64);
    }
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_two_positive_numbers() {
        assert_eq!(
            OffloadRates::parse("25, 60.5"),
            Some(OffloadRates { link: 25.0, processor: 60.5 })
        );
        for text in ["25", "25,0", "-1,2", "inf,2", "nan,2", "1,2,3", "25GB,60GB"] {
            assert_eq!(OffloadRates::parse(text), None, "{text}");
        }
    }
}
