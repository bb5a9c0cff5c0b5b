//! Answers a step's logits requests, with the kernels of kernels/cuda/select.
//!
//! The requests go to the card as a *selection*. Usually it is *early*: it travels with the step's
//! tables, and its first kernel is the last of the step's graph. One that waits for a grammar's masks,
//! or has long lists, is *late*: `collect` uploads it and launches its kernels behind the step.

mod records;
mod results;

use ninfer_program::{LogitsOutput, Select, Span, limits};

pub(crate) use self::records::{EMPTY_SELECTION, Selection, SelectionLimits};
pub(crate) use self::results::MAX_RESULTS;
use crate::CudaError;
use crate::driver::{CudaStream, Kernel, KernelParameters, LaunchConfig, Ptr, View};
use crate::loader::Loader;
use crate::mailbox::{EARLY_WORDS, Mailbox};
use crate::step::CardStep;

const THREADS: u32 = 256;
/// The logits of one block.
const TILE: usize = 4096;
/// The size of `WideRow`: four histograms of 2,048 buckets, one of them 64 bits wide, and the cuts.
const WIDE_ROW_BYTES: usize = 20 * 2048 + 48;

#[derive(Clone, Copy)]
#[repr(C)]
struct Parameters {
    logits: View,
    selection: Ptr,
    results: Ptr,
    tile_best: Ptr,
    summaries: Ptr,
    tile_masses: Ptr,
    wide_rows: Ptr,
    /// For each record, how many of its blocks are done.
    arrivals: Ptr,
    vocab: u64,
}

// SAFETY: it mirrors `Parameters` of select.cuh. Its memory is sized for the selection's limits, and
// the step's rules keep the rows and the tokens in range.
unsafe impl KernelParameters for Parameters {}

/// A pass's `Select`.
pub(crate) struct LogitsSelector {
    rank: Kernel<Parameters>,
    buckets: Kernel<Parameters>,
    cut_count: Kernel<Parameters>,
    cut_share: Kernel<Parameters>,
    draw: Kernel<Parameters>,
    /// For an early selection, with the results on the card.
    parameters: Parameters,
    late_selection: Ptr,
    limits: SelectionLimits,
}

/// What is needed to answer a step's requests, once its spans are gone.
#[derive(Default)]
pub(crate) struct PendingLogits {
    early: Option<Selection>,
    late: Vec<Selection>,
    /// For each request, whether it wants every logit.
    whole_rows: Vec<bool>,
}

impl LogitsSelector {
    /// `early_selection` is where the mailbox delivers one.
    pub(crate) fn new(
        loader: &mut Loader,
        op: &Select,
        early_selection: Ptr,
    ) -> Result<Self, CudaError> {
        let limits = SelectionLimits::new(op.vocab, &loader.capacity);
        let records = limits.records;
        let tiles = op.vocab.div_ceil(TILE);
        let [late_selection, results, tile_best, summaries, tile_masses, wide_rows] = loader
            .scratch_parts([
                4 * limits.words(),
                records * 8 * MAX_RESULTS,
                records * 8 * 2 * limits::TOP_K * (tiles | 1),
                records * 16 * tiles * THREADS as usize / 32,
                records * 16 * tiles,
                records * WIDE_ROW_BYTES,
            ]);
        let parameters = Parameters {
            logits: loader.view(op.logits.columns(0)),
            selection: early_selection,
            results,
            tile_best,
            summaries,
            tile_masses,
            wide_rows,
            arrivals: loader.alloc(4 * records),
            vocab: op.vocab as u64,
        };
        Ok(Self {
            rank: loader.kernel("select", "select_rank")?,
            buckets: loader.kernel("select-wide", "select_buckets")?,
            cut_count: loader.kernel("select-wide", "select_cut_count")?,
            cut_share: loader.kernel("select-wide", "select_cut_share")?,
            draw: loader.kernel("select-wide", "select_draw")?,
            parameters,
            late_selection,
            limits,
        })
    }

    /// The step's selection, if it is early.
    pub(crate) fn early_selection(&self, spans: &[Span<'_>]) -> Option<Selection> {
        let is_early = self.limits.is_complete_within(spans, EARLY_WORDS);
        is_early.then(|| self.limits.pack(spans).pop()).flatten()
    }

    /// The step's last kernel. It depends only on the step's shape, and does nothing unless there is an
    /// early selection.
    pub(crate) fn launch_in_step(
        &self,
        step: &CardStep,
        mailbox: &Mailbox,
    ) -> Result<(), CudaError> {
        let records = self.limits.records.min(step.tables.requests.count as usize);
        if records == 0 {
            return Ok(());
        }
        step.launch(&self.rank, self.grid(records), &self.parameters(mailbox))
    }

    /// Enqueues what is left of an `early` selection after the step, or else packs the late ones.
    pub(crate) fn follow_step(
        &self,
        step: &CardStep,
        early: Option<Selection>,
        mailbox: &mut Mailbox,
    ) -> Result<PendingLogits, CudaError> {
        let mut late = Vec::new();
        match &early {
            Some(selection) => {
                self.launch_rest(step, selection, self.parameters(mailbox), mailbox)?
            }
            None => late = self.limits.pack(step.spans),
        }
        let requests = step.spans.iter().flat_map(|span| span.logit_rows);
        Ok(PendingLogits { early, late, whole_rows: requests.map(|it| it.all_logits).collect() })
    }

    /// Runs any late selections, and waits for the answers.
    pub(crate) fn collect(
        &self,
        step: &CardStep,
        pending: PendingLogits,
        mailbox: &mut Mailbox,
    ) -> Result<Vec<LogitsOutput>, CudaError> {
        let mut outputs = vec![LogitsOutput::default(); pending.whole_rows.len()];
        if let Some(selection) = &pending.early {
            read_results(selection, mailbox, &mut outputs)?;
        }
        for mut selection in pending.late {
            mailbox.send_late(&mut selection, self.late_selection)?;
            let parameters =
                Parameters { selection: self.late_selection, ..self.parameters(mailbox) };
            let grid = self.grid(selection.wanted.len());
            step.without_overlap().launch(&self.rank, grid, &parameters)?;
            self.launch_rest(step, &selection, parameters, mailbox)?;
            read_results(&selection, mailbox, &mut outputs)?;
        }

        let mut first = 0;
        for alike in pending.whole_rows.chunk_by(|a, b| a == b) {
            if alike[0] {
                self.download_rows(step.stream, first, &mut outputs[first..][..alike.len()])?;
            }
            first += alike.len();
        }
        Ok(outputs)
    }

    fn parameters(&self, mailbox: &Mailbox) -> Parameters {
        let results = mailbox.mapped_results().unwrap_or(self.parameters.results);
        Parameters { results, ..self.parameters }
    }

    fn grid(&self, records: usize) -> LaunchConfig {
        LaunchConfig::new([self.limits.vocab.div_ceil(TILE) as u32, records as u32, 1], THREADS)
    }

    /// Enqueues what follows the ranking: any wide draws, and the results' way back.
    fn launch_rest(
        &self,
        step: &CardStep,
        selection: &Selection,
        parameters: Parameters,
        mailbox: &mut Mailbox,
    ) -> Result<(), CudaError> {
        let work = selection.wide_work();
        for (kernel, is_needed) in [
            (&self.buckets, work.cuts_by_count || work.cuts_by_share),
            (&self.cut_count, work.cuts_by_count),
            (&self.cut_share, work.cuts_by_share),
            (&self.draw, work.draws),
        ] {
            if is_needed {
                step.launch(kernel, self.grid(selection.wanted.len()), &parameters)?;
            }
        }
        mailbox.fetch_unmapped_results(selection.results, parameters.results)
    }

    /// Fetches the rows of logits from `first` on, in one copy. They are too large to keep pinned memory
    /// for, and a copy to pageable memory blocks, so that is not done in `submit`.
    fn download_rows(
        &self,
        stream: &CudaStream,
        first: usize,
        outputs: &mut [LogitsOutput],
    ) -> Result<(), CudaError> {
        let from = self.parameters.logits.starting_at_row(first);
        let stride = from.stride as usize;
        let mut rows = vec![0.0f32; outputs.len() * stride];
        stream.download(bytemuck::cast_slice_mut(&mut rows), from.first)?;
        for (output, row) in outputs.iter_mut().zip(rows.chunks_exact(stride)) {
            output.logits = row[..self.limits.vocab].to_vec();
        }
        Ok(())
    }
}

fn read_results(
    selection: &Selection,
    mailbox: &mut Mailbox,
    outputs: &mut [LogitsOutput],
) -> Result<(), CudaError> {
    let mut results = mailbox.wait_for_results(selection.results)?;
    for wanted in &selection.wanted {
        let (own, rest) = results.split_at(wanted.count());
        outputs[wanted.row] = wanted.read(own);
        results = rest;
    }
    Ok(())
}
