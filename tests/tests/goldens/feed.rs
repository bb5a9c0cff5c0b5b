//! The ways of cutting sequences into steps.

use libtest_mimic::Failed;
use ninfer_program::{
    Backend, Capacity, Executor, KvDtype, LogitsRequest, PAGE_TOKENS, Program, Span,
};

use crate::data::Sequence;
use crate::drift::Score;

const SEQUENCES: usize = 4;
const CONTEXT: usize = 512;
/// On either side of a page, of a delta-net chunk, and of the sizes that have kernels of their own.
const CHUNKS: [usize; 8] = [70, 1, 2, 33, 7, 64, 17, 3];

#[derive(Clone, Copy, Debug)]
pub(crate) enum Feed {
    /// Each sequence in one step.
    Whole,
    /// Each sequence alone, in uneven pieces.
    Chunked,
    /// All sequences together, each at another place in the list of pieces.
    Batched,
    /// Each sequence alone: its prompt, then one token a step.
    TokenByToken,
    /// The same for all sequences together.
    BatchedDecode,
}

pub(crate) struct Loaded(Box<dyn Executor>);

impl Loaded {
    pub(crate) fn new(backend: &dyn Backend, program: &Program) -> Result<Self, Failed> {
        let capacity = Capacity {
            tokens: CONTEXT,
            spans: SEQUENCES,
            logit_rows: CONTEXT,
            context: CONTEXT,
            pages: SEQUENCES * CONTEXT / PAGE_TOKENS,
            slots: SEQUENCES,
            drafts: 0,
            kv: KvDtype::Bf16,
        };
        Ok(Self(backend.load(program, &capacity, &|_| ())?))
    }

    /// The scores of every sequence's scored tokens, sequence after sequence.
    pub(crate) fn score(
        &mut self,
        sequences: &[&Sequence],
        feed: Feed,
    ) -> Result<Vec<Score>, Failed> {
        let together =
            if matches!(feed, Feed::Batched | Feed::BatchedDecode) { SEQUENCES } else { 1 };
        let mut scores = Vec::new();
        for group in sequences.chunks(together) {
            let mut lanes: Vec<_> =
                group.iter().enumerate().map(|(slot, it)| Lane::new(slot, it)).collect();
            let mut step = 0;
            while lanes.iter().any(|lane| lane.left() > 0) {
                self.step(&mut lanes, feed, step)?;
                step += 1;
            }
            scores.extend(lanes.into_iter().flat_map(|lane| lane.scores));
        }
        Ok(scores)
    }

    fn step(&mut self, lanes: &mut [Lane<'_>], feed: Feed, step: usize) -> Result<(), Failed> {
        let mut lanes: Vec<_> = lanes.iter_mut().filter(|lane| lane.left() > 0).collect();
        let spans: Vec<_> = lanes.iter().map(|lane| lane.span(feed, step)).collect();
        let mut selections = self.0.run(&spans)?.into_iter();
        let sizes: Vec<_> =
            spans.iter().map(|span| (span.tokens.len(), span.logit_rows.len())).collect();
        for (lane, (tokens, picks)) in lanes.iter_mut().zip(sizes) {
            lane.fed += tokens;
            lane.scores.extend(selections.by_ref().take(picks).map(|it| Score::of(&it)));
        }
        Ok(())
    }
}

/// One sequence on its way through.
struct Lane<'a> {
    sequence: &'a Sequence,
    slot: usize,
    pages: Vec<u32>,
    /// One after each token but the last.
    picks: Vec<LogitsRequest<'static>>,
    fed: usize,
    scores: Vec<Score>,
}

impl<'a> Lane<'a> {
    fn new(slot: usize, sequence: &'a Sequence) -> Self {
        // Backwards, and among the other lanes' pages.
        let pages = (0..CONTEXT / PAGE_TOKENS).rev().map(|page| (page * SEQUENCES + slot) as u32);
        let pick = |&next: &u32| LogitsRequest {
            top_k: 2,
            target: Some(next),
            ..LogitsRequest::default()
        };
        let picks = sequence.tokens[1..].iter().map(pick).collect();
        Self { sequence, slot, pages: pages.collect(), picks, fed: 0, scores: Vec::new() }
    }

    fn left(&self) -> usize {
        self.picks.len() - self.fed
    }

    fn span(&self, feed: Feed, step: usize) -> Span<'_> {
        let given = self.sequence.given();
        let wanted = match feed {
            Feed::Whole => CONTEXT,
            Feed::Chunked | Feed::Batched => CHUNKS[(step + self.slot) % CHUNKS.len()],
            Feed::TokenByToken | Feed::BatchedDecode if step == 0 => given,
            Feed::TokenByToken | Feed::BatchedDecode => 1,
        };
        let end = self.fed + wanted.min(self.left());
        Span {
            tokens: &self.sequence.tokens[self.fed..end],
            start: self.fed,
            block_table: &self.pages,
            slot: self.slot as u32,
            coordinates: None,
            logit_rows: &self.picks[(given - 1).clamp(self.fed, end)..end],
            ..Span::default()
        }
    }
}
