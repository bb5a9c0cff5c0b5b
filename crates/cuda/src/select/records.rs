//! The records of kernels/cuda/select/select.cuh, and how a step's requests are packed into them.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Capacity, LogitsRequest, Span, TokenMask, WideCuts};

use super::results::WantedResults;

/// The most records in a selection. Scratch memory grows with it.
const MAX_RECORDS: usize = 128;
/// A selection begins with its length in words and its number of records.
const HEADER_WORDS: usize = 4;
const RECORD_WORDS: usize = size_of::<SelectRecord>() / 4;
/// A selection that lists no request.
pub(crate) const EMPTY_SELECTION: [u32; HEADER_WORDS] = [HEADER_WORDS as u32, 0, 0, 0];

/// Lists are given by their first word in the selection, and zero stands for none.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct SelectRecord {
    row: u32,
    results: u32,
    top_k: u32,
    /// `u32::MAX` for none.
    target: u32,
    ranked: u32,
    wants_logprobs: u32,
    is_wide: u32,
    penalty: f32,
    repeated: u32,
    allowed: u32,
    biases: u32,
    bias_count: u32,
    temperature: f32,
    /// Zero if top-k keeps all.
    cut_count: u32,
    /// `u64::MAX` if top-p keeps all.
    cut_share: u64,
    least_weight: u64,
    share: u64,
}

/// The sizes of one pass's selections.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SelectionLimits {
    pub(super) vocab: usize,
    pub(crate) records: usize,
}

impl SelectionLimits {
    pub(crate) fn new(vocab: usize, capacity: &Capacity) -> Self {
        Self { vocab, records: capacity.logit_rows.min(MAX_RECORDS) }
    }

    /// Room for a mask on every record, and for one record with the longest lists.
    pub(crate) fn words(self) -> usize {
        let lists = (self.records + 1) * self.bit_set_words() + 2 * self.vocab;
        HEADER_WORDS + self.records * RECORD_WORDS + lists
    }

    /// It is even, which keeps the biases aligned.
    fn bit_set_words(self) -> usize {
        self.vocab.div_ceil(64) * 2
    }

    fn words_of(self, request: &LogitsRequest<'_>) -> usize {
        let lists = request.draw.map_or(0, |draw| {
            let sets = usize::from(draw.repetition.is_some()) + usize::from(draw.mask.is_some());
            sets * self.bit_set_words() + 2 * draw.logit_bias.len()
        });
        RECORD_WORDS + lists
    }

    /// Whether all of a step's requests make one selection of at most `words`, which waits for no mask.
    pub(super) fn is_complete_within(self, spans: &[Span<'_>], words: usize) -> bool {
        let requests = || listed(spans).map(|(_, request)| request);
        let needed: usize = requests().map(|request| self.words_of(request)).sum();
        HEADER_WORDS + needed <= words.min(self.words())
            && requests().count() <= self.records
            && requests().all(|request| request.draw.is_none_or(|draw| draw.mask.is_none()))
    }

    /// Packs a step's requests into as few selections as hold them. Usually that is one.
    pub(super) fn pack(self, spans: &[Span<'_>]) -> Vec<Selection> {
        let requests: Vec<_> = listed(spans).collect();
        let mut selections = Vec::new();
        let mut rest = &requests[..];
        while !rest.is_empty() {
            let mut words = HEADER_WORDS;
            let fitting = rest.iter().take(self.records).take_while(|(_, request)| {
                words += self.words_of(request);
                words <= self.words()
            });
            let (own, later) = rest.split_at(fitting.count());
            selections.push(Selection::new(self, own));
            rest = later;
        }
        selections
    }
}

/// The requests that the kernels have a part in, each with its row.
fn listed<'a>(spans: &'a [Span<'a>]) -> impl Iterator<Item = (usize, &'a LogitsRequest<'a>)> {
    let all = spans.iter().flat_map(|span| span.logit_rows).enumerate();
    all.filter(|(_, it)| it.top_k > 0 || it.target.is_some() || it.draw.is_some())
}

/// The requests that one round of the kernels answers.
pub(crate) struct Selection {
    limits: SelectionLimits,
    records: Vec<SelectRecord>,
    /// What follows the records, up to the masks.
    lists: Vec<u32>,
    /// Each with the index of its record.
    masks: Vec<(usize, TokenMask)>,
    pub(super) wanted: Vec<WantedResults>,
    /// How many results its records have together.
    pub(crate) results: usize,
}

/// Which of wide.cu's kernels a selection needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct WideWork {
    pub(super) cuts_by_count: bool,
    pub(super) cuts_by_share: bool,
    pub(super) draws: bool,
}

impl Selection {
    fn new(limits: SelectionLimits, requests: &[(usize, &LogitsRequest<'_>)]) -> Self {
        let mut selection = Self {
            limits,
            records: Vec::with_capacity(requests.len()),
            lists: Vec::new(),
            masks: Vec::new(),
            wanted: Vec::with_capacity(requests.len()),
            results: 0,
        };
        let lists_start = HEADER_WORDS + requests.len() * RECORD_WORDS;
        for &(row, request) in requests {
            selection.add(row, request, lists_start);
        }
        selection
    }

    fn add(&mut self, row: usize, request: &LogitsRequest<'_>, lists_start: usize) {
        let wanted = WantedResults::new(row, request);
        let mut record = SelectRecord {
            row: row as u32,
            results: self.results as u32,
            top_k: request.top_k as u32,
            target: request.target.unwrap_or(u32::MAX),
            ranked: wanted.ranked() as u32,
            wants_logprobs: request.wants_logprobs().into(),
            cut_share: u64::MAX,
            ..SelectRecord::zeroed()
        };
        if let Some(draw) = &request.draw {
            if let Some(repetition) = draw.repetition {
                record.penalty = repetition.penalty;
                record.repeated = (lists_start + self.lists.len()) as u32;
                let end = self.lists.len() + self.limits.bit_set_words();
                self.lists.extend_from_slice(repetition.tokens);
                self.lists.resize(end, 0);
            }
            record.biases = (lists_start + self.lists.len()) as u32;
            record.bias_count = draw.logit_bias.len() as u32;
            let biases = draw.logit_bias.iter().map(|&(token, amount)| [token, amount.to_bits()]);
            self.lists.extend(biases.flatten());
            self.masks.extend(draw.mask.map(|mask| (self.records.len(), mask.clone())));
            if draw.ranked_count().is_none() {
                let cuts = WideCuts::new(draw, self.limits.vocab);
                record = SelectRecord {
                    is_wide: 1,
                    temperature: cuts.temperature,
                    cut_count: cuts.top_k.unwrap_or(0),
                    cut_share: cuts.top_p.unwrap_or(u64::MAX),
                    least_weight: cuts.least_weight,
                    share: cuts.share,
                    ..record
                };
            }
        }
        self.results += wanted.count();
        self.records.push(record);
        self.wanted.push(wanted);
    }

    pub(super) fn wide_work(&self) -> WideWork {
        let any = |has: fn(&SelectRecord) -> bool| self.records.iter().any(has);
        WideWork {
            cuts_by_count: any(|record| record.cut_count != 0),
            cuts_by_share: any(|record| record.cut_share != u64::MAX),
            draws: any(|record| record.is_wide != 0),
        }
    }

    /// Writes it as the kernels read it, and returns its length. This waits for its masks.
    pub(crate) fn write(&mut self, words: &mut [u32]) -> usize {
        let lists_start = HEADER_WORDS + self.records.len() * RECORD_WORDS;
        let mut end = lists_start + self.lists.len();
        words[lists_start..end].copy_from_slice(&self.lists);
        for (index, mask) in &self.masks {
            let Some(bits) = mask.bits() else { continue };
            let place = &mut words[end..][..self.limits.bit_set_words()];
            let (given, missing) = place.split_at_mut(bits.len().min(place.len()));
            given.copy_from_slice(&bits[..given.len()]);
            missing.fill(0);
            self.records[*index].allowed = end as u32;
            end += self.limits.bit_set_words();
        }
        words[..HEADER_WORDS].copy_from_slice(&[end as u32, self.records.len() as u32, 0, 0]);
        words[HEADER_WORDS..lists_start].copy_from_slice(bytemuck::cast_slice(&self.records));
        end
    }
}
