//! A step as the kernels read it: a few tables that go to the card in one copy.
//!
//! kernels/cuda/tables.cuh declares the same records. In a step of brief spans every table's
//! address follows from its [`Shape`] alone, which is what lets a graph be replayed.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Capacity, PAGE_TOKENS, Pass, Span, limits};

use crate::driver::Ptr;

/// The most tokens in a brief span: one that decodes, or verifies drafts.
pub(crate) const BRIEF_TOKENS: usize = limits::DRAFTS + 1;
/// Tokens in one chunk of a long span.
pub(crate) const CHUNK_TOKENS: usize = 32;
/// The adjustments that travel with a step. Any more follow in batches of this size.
pub(crate) const ADJUSTMENTS: usize = 1 << 15;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct SpanRecord {
    /// The row of its first token.
    pub(crate) row: u32,
    pub(crate) length: u32,
    pub(crate) start: u32,
    slot: u32,
    /// Where its pages begin in the table of pages.
    pages: u32,
    /// Where its parts begin if it is brief, and otherwise its chunks.
    first_piece: u32,
    pieces: u32,
    accepted: u16,
    drafts: u16,
}

/// The pages of a brief span that one block attends to. Unused parts have none.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct PartRecord {
    row: u32,
    /// Where the part's pages begin in the table of pages.
    pages: u32,
    /// How many positions of those pages are in use.
    positions: u32,
    /// Its index among the brief spans, and [`APPENDS`] if this is its last part.
    span: u32,
}

const APPENDS: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct PickRecord {
    /// The row after its span's last.
    end: u32,
    /// The span's picks from this one on.
    left: u32,
    top: u32,
    /// `u32::MAX` for none.
    target: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct AdjustmentRecord {
    pick: u32,
    token: u32,
    amount: f32,
}

/// Some records on the card.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Table {
    pub(crate) ptr: Ptr,
    pub(crate) count: u32,
}

/// All that the launches of a step of brief spans depend on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub(crate) pass: Pass,
    spans: u32,
    tokens: u32,
    picks: u32,
    /// The tokens of the longest brief span.
    pub(crate) longest: u32,
    /// Whether each brief span is one token that leaves the journal unread.
    pub(crate) plain: bool,
}

/// Where one step's tables are.
#[derive(Debug)]
pub(crate) struct Tables {
    pub(crate) shape: Shape,
    pub(crate) token_ids: Table,
    /// Three for each token.
    pub(crate) coordinates: Table,
    /// In the draft pass, the row that each token recalls.
    pub(crate) recalls: Table,
    pub(crate) picks: Table,
    pub(crate) briefs: Table,
    pub(crate) parts: Table,
    pub(crate) pages: Table,
    /// The long spans.
    pub(crate) runs: Table,
    /// For each chunk, the index of its run.
    pub(crate) chunks: Table,
    /// What the delta net does before the runs: spans of no tokens that accept drafts.
    pub(crate) replays: Table,
    /// And after them: spans of nothing but their drafts.
    pub(crate) tails: Table,
    pub(crate) adjustments: Table,
    /// The host's copy of `runs`.
    pub(crate) run_records: Vec<SpanRecord>,
    /// The words to copy to the card.
    pub(crate) words: usize,
}

/// How many parts keep every multiprocessor busy.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PartsWanted {
    /// When every brief span is one token.
    pub(crate) single: usize,
    pub(crate) several: usize,
}

impl PartsWanted {
    /// The parts that a step's brief spans are launched with.
    pub(crate) fn count(self, spans: usize, longest: usize) -> usize {
        // Two for each span leave room to cut the deep ones when most are shallow.
        let least = spans.saturating_mul(2);
        match longest {
            0 => 0,
            1 => self.single.max(least),
            _ => self.several.max(least),
        }
    }
}

/// Lays steps out at one address on the card.
pub(crate) struct Layout {
    pub(crate) start: Ptr,
    pub(crate) parts_wanted: PartsWanted,
}

/// The most long spans in a step.
fn most_runs(capacity: &Capacity) -> usize {
    capacity.spans.min(capacity.tokens / (BRIEF_TOKENS + 1))
}

/// The most chunks in a step.
pub(crate) fn most_chunks(capacity: &Capacity) -> usize {
    (capacity.tokens / CHUNK_TOKENS).saturating_add(most_runs(capacity))
}

/// Every adjustment of a step, pick after pick.
pub(crate) fn adjustments(spans: &[Span<'_>]) -> impl Iterator<Item = AdjustmentRecord> {
    spans.iter().flat_map(|span| span.logit_rows).zip(0..).flat_map(|(asked, pick)| {
        let record = move |&(token, amount)| AdjustmentRecord { pick, token, amount };
        asked.logit_bias.iter().map(record)
    })
}

impl Layout {
    /// The most words that a step takes.
    pub(crate) fn most_words(capacity: &Capacity, parts_wanted: PartsWanted) -> usize {
        let parts = |longest| parts_wanted.count(capacity.spans, longest);
        let tables = [
            (capacity.tokens, 5),
            (capacity.logit_rows, size_of::<PickRecord>() / 4),
            (capacity.spans, size_of::<SpanRecord>() / 4 + capacity.pages_per_span()),
            (most_runs(capacity), 2 * size_of::<SpanRecord>() / 4),
            (parts(1).max(parts(2)), size_of::<PartRecord>() / 4),
            (most_chunks(capacity), 1),
            (ADJUSTMENTS, size_of::<AdjustmentRecord>() / 4),
            (12, Writer::ALIGNMENT),
        ];
        tables
            .into_iter()
            .map(|(count, words)| count.saturating_mul(words))
            .fold(0, usize::saturating_add)
    }

    /// Writes the tables of a step that is within the capacity.
    pub(crate) fn write(&self, pass: Pass, spans: &[Span<'_>], words: &mut [u32]) -> Tables {
        let (mut briefs, mut runs, mut picks) = (vec![], vec![], vec![]);
        let (mut row, mut pages) = (0, 0);
        for span in spans {
            let record = SpanRecord {
                row,
                length: span.tokens.len() as u32,
                start: span.start as u32,
                slot: span.slot,
                pages,
                accepted: span.accepted as u16,
                drafts: span.drafts as u16,
                ..SpanRecord::zeroed()
            };
            row += record.length;
            pages += record.used_pages() as u32;
            if span.tokens.len() <= BRIEF_TOKENS {
                briefs.push(record)
            } else {
                runs.push(record)
            }
            let numbered = span.logit_rows.iter().zip((1..=span.logit_rows.len() as u32).rev());
            picks.extend(numbered.map(|(pick, left)| PickRecord {
                end: row,
                left,
                top: pick.top_k as u32,
                target: pick.target.unwrap_or(u32::MAX),
            }));
        }
        let shape = Shape {
            pass,
            spans: spans.len() as u32,
            tokens: row,
            picks: picks.len() as u32,
            longest: briefs.iter().map(|span| span.length).max().unwrap_or(0),
            plain: briefs.iter().all(|span| span.length == 1 && span.accepted == 0),
        };
        let part_count = self.parts_wanted.count(briefs.len(), shape.longest as usize);
        let (parts, chunks) = (cut_parts(&mut briefs, part_count), cut_chunks(&mut runs));
        let recalling = spans.iter().filter(|_| pass == Pass::Mtp);
        let used_pages = |span: &Span<'_>| span.end().div_ceil(PAGE_TOKENS);

        let mut writer = Writer { start: self.start, words, used: 0 };
        Tables {
            shape,
            token_ids: writer.table(spans.iter().flat_map(|span| span.tokens).copied()),
            coordinates: writer.table(
                spans.iter().flat_map(|span| (0..span.tokens.len()).map(|at| span.coordinate(at))),
            ),
            recalls: writer.table(
                recalling.flat_map(|span| (span.previous_row as u32..).take(span.tokens.len())),
            ),
            picks: writer.table(picks),
            briefs: writer.table(briefs),
            parts: writer.table(parts),
            pages: writer.table(
                spans.iter().flat_map(|span| &span.block_table[..used_pages(span)]).copied(),
            ),
            runs: writer.table(runs.iter().copied()),
            chunks: writer.table(chunks),
            replays: writer.table(runs.iter().filter_map(SpanRecord::replay)),
            tails: writer.table(runs.iter().filter_map(SpanRecord::tail)),
            adjustments: writer.table(adjustments(spans).take(ADJUSTMENTS)),
            run_records: runs,
            words: writer.used,
        }
    }
}

impl SpanRecord {
    fn end(&self) -> usize {
        (self.start + self.length) as usize
    }

    fn used_pages(&self) -> usize {
        self.end().div_ceil(PAGE_TOKENS)
    }

    fn replay(&self) -> Option<Self> {
        (self.accepted > 0).then_some(Self { length: 0, drafts: 0, ..*self })
    }

    fn tail(&self) -> Option<Self> {
        let length = u32::from(self.drafts);
        let (row, start) = (self.row + self.length - length, self.start + self.length - length);
        (length > 0).then_some(Self { row, length, start, accepted: 0, ..*self })
    }
}

/// Cuts the spans' pages into `count` parts, of which the last may be unused.
fn cut_parts(spans: &mut [SpanRecord], count: usize) -> Vec<PartRecord> {
    let depths: Vec<_> = spans.iter().map(SpanRecord::used_pages).collect();
    let (reach, mut parts) = (pages_per_part(&depths, count) * PAGE_TOKENS, Vec::new());
    for (span, index) in spans.iter_mut().zip(0..) {
        let (first, end) = (parts.len(), span.end());
        parts.extend((0..end).step_by(reach).map(|position| PartRecord {
            row: span.row,
            pages: span.pages + (position / PAGE_TOKENS) as u32,
            positions: reach.min(end - position) as u32,
            span: if position + reach >= end { index | APPENDS } else { index },
        }));
        (span.first_piece, span.pieces) = (first as u32, (parts.len() - first) as u32);
    }
    parts.resize(count, PartRecord::zeroed());
    parts
}

/// Cuts the spans' tokens into chunks, and returns each one's span.
fn cut_chunks(spans: &mut [SpanRecord]) -> Vec<u32> {
    let mut chunks = Vec::new();
    for (span, index) in spans.iter_mut().zip(0..) {
        span.first_piece = chunks.len() as u32;
        span.pieces = span.length.div_ceil(CHUNK_TOKENS as u32);
        chunks.resize(chunks.len() + span.pieces as usize, index);
    }
    chunks
}

/// The smallest part that cuts spans of `depths` pages into no more than `parts` parts.
fn pages_per_part(depths: &[usize], parts: usize) -> usize {
    let (mut low, mut high) = (1, depths.iter().copied().max().unwrap_or(1));
    while low < high {
        let middle = (low + high) / 2;
        if depths.iter().map(|depth| depth.div_ceil(middle)).sum::<usize>() <= parts {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low
}

struct Writer<'a> {
    start: Ptr,
    words: &'a mut [u32],
    used: usize,
}

impl Writer<'_> {
    /// In words, so that kernels can load records 16 bytes at a time.
    const ALIGNMENT: usize = 4;

    fn table<T: Pod>(&mut self, records: impl IntoIterator<Item = T>) -> Table {
        self.used = self.used.next_multiple_of(Self::ALIGNMENT);
        let mut table = Table { ptr: self.start.offset(4 * self.used), count: 0 };
        for record in records {
            let record: &[u32] = bytemuck::cast_slice(std::slice::from_ref(&record));
            self.words[self.used..][..record.len()].copy_from_slice(record);
            self.used += record.len();
            table.count += 1;
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use ninfer_program::{KvDtype, LogitsRequest};

    use super::*;

    const CAPACITY: Capacity = Capacity {
        tokens: 32,
        spans: 32,
        logit_rows: 32,
        context: 131_072,
        pages: 1 << 16,
        slots: 32,
        drafts: 0,
        kv: KvDtype::Bf16,
    };

    fn decode(wanted: usize, starts: &[usize]) -> (Tables, Vec<PartRecord>) {
        let parts_wanted = PartsWanted { single: wanted, several: wanted };
        let (pages, picks) = (vec![0; CAPACITY.pages_per_span()], [LogitsRequest::default()]);
        let span = |&start| Span {
            tokens: &[0],
            start,
            block_table: &pages,
            logit_rows: &picks,
            ..Span::default()
        };
        let mut words = vec![0; Layout::most_words(&CAPACITY, parts_wanted)];
        let spans: Vec<_> = starts.iter().map(span).collect();
        let tables =
            Layout { start: Ptr::NULL, parts_wanted }.write(Pass::Main, &spans, &mut words);
        let parts = bytemuck::cast_slice(
            &words[tables.parts.ptr.0 as usize / 4..][..4 * tables.parts.count as usize],
        );
        let parts = parts.to_vec();
        (tables, parts)
    }

    #[test]
    fn parts_cover_each_position_once_and_tables_lie_where_the_graph_has_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (wanted, sequences) = (random.usize(..300), random.usize(1..=32));
            let starts: Vec<_> =
                (0..sequences).map(|_| random.usize(..131_072) >> random.u8(..17)).collect();
            let (tables, parts) = decode(wanted, &starts);
            for (row, start) in (0..).zip(&starts) {
                let own: Vec<_> =
                    parts.iter().filter(|part| part.row == row && part.positions > 0).collect();
                assert_eq!(
                    own.iter().map(|part| part.positions as usize).sum::<usize>(),
                    start + 1
                );
                assert_eq!(
                    own.iter().position(|part| part.span == row | APPENDS),
                    Some(own.len() - 1)
                );
                assert!(
                    own.windows(2)
                        .all(|two| (two[1].pages - two[0].pages) * 64 == two[0].positions)
                );
            }
            let (recorded, _) = decode(wanted, &vec![0; sequences]);
            let places =
                |t: Tables| (t.token_ids, t.coordinates, t.picks, t.briefs, t.parts, t.pages.ptr);
            assert_eq!(places(tables), places(recorded));
        }
    }

    #[test]
    fn a_deep_sequence_among_shallow_ones_gets_the_spare_parts() {
        let (_, parts) = decode(66, &[5, 32_767, 100]);
        assert_eq!(parts.iter().filter(|part| part.row == 1).count(), 64);
    }
}
