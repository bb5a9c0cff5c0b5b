//! A step as the kernels read it: a few tables that go to the card in one copy.
//!
//! kernels/cuda/tables.cuh declares the same records. In a decode step every table's address
//! follows from the number of sequences alone, which is what lets a graph be replayed.

use bytemuck::{Pod, Zeroable};
use ninfer_program::{Capacity, PAGE_TOKENS, Span};

use crate::driver::Ptr;

/// Tokens in one chunk of a span that has several.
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
    pub(crate) slot: u32,
    /// Where its pages begin in the table of pages.
    pub(crate) pages: u32,
    /// Where its parts begin if it has one token, and otherwise its chunks.
    pub(crate) first_piece: u32,
    pub(crate) pieces: u32,
    padding: u32,
}

/// The pages of a one-token span that one block attends to. Unused parts have none.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct PartRecord {
    row: u32,
    /// Where the part's pages begin in the table of pages.
    pages: u32,
    /// How many positions of those pages are in use.
    positions: u32,
    /// 1 if the last of them is the new token's.
    appends: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
struct PickRecord {
    row: u32,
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

/// Where one step's tables are.
#[derive(Debug)]
pub(crate) struct Tables {
    pub(crate) token_ids: Table,
    /// Three for each token.
    pub(crate) coordinates: Table,
    pub(crate) picks: Table,
    /// The spans of one token.
    pub(crate) singles: Table,
    pub(crate) parts: Table,
    /// The spans of several tokens.
    pub(crate) runs: Table,
    /// For each chunk, the index of its run.
    pub(crate) chunks: Table,
    pub(crate) pages: Table,
    pub(crate) adjustments: Table,
    /// The host's copy of `runs`.
    pub(crate) run_records: Vec<SpanRecord>,
    /// The words to copy to the card.
    pub(crate) words: usize,
}

/// Lays steps out at one address on the card.
pub(crate) struct Layout {
    pub(crate) start: Ptr,
    /// How many parts keep every multiprocessor busy.
    pub(crate) parts_wanted: usize,
}

/// The parts that a step with this many one-token spans is launched with.
pub(crate) fn part_count(parts_wanted: usize, singles: usize) -> usize {
    // Two for each span leave room to cut the long ones when most are short.
    if singles == 0 { 0 } else { parts_wanted.max(singles.saturating_mul(2)) }
}

/// The most chunks in a step.
pub(crate) fn most_chunks(capacity: &Capacity) -> usize {
    (capacity.tokens / CHUNK_TOKENS).saturating_add(capacity.spans.min(capacity.tokens / 2))
}

/// Every adjustment of a step, pick after pick.
pub(crate) fn adjustments(spans: &[Span<'_>]) -> impl Iterator<Item = AdjustmentRecord> {
    spans.iter().flat_map(|span| span.picks).zip(0..).flat_map(|(asked, pick)| {
        let record = move |&(token, amount)| AdjustmentRecord { pick, token, amount };
        asked.adjustments.iter().map(record)
    })
}

impl Layout {
    /// The most words that a step takes.
    pub(crate) fn most_words(capacity: &Capacity, parts_wanted: usize) -> usize {
        let tables = [
            (capacity.tokens, 4),
            (capacity.picks, size_of::<PickRecord>() / 4),
            (capacity.spans, size_of::<SpanRecord>() / 4 + capacity.pages_per_span()),
            (part_count(parts_wanted, capacity.spans), size_of::<PartRecord>() / 4),
            (most_chunks(capacity), 1),
            (ADJUSTMENTS, size_of::<AdjustmentRecord>() / 4),
            (9, Writer::ALIGNMENT),
        ];
        tables
            .into_iter()
            .map(|(count, words)| count.saturating_mul(words))
            .fold(0, usize::saturating_add)
    }

    /// Writes the tables of a step that is within the capacity.
    pub(crate) fn write(&self, spans: &[Span<'_>], words: &mut [u32]) -> Tables {
        let used_pages = |span: &Span<'_>| span.end().div_ceil(PAGE_TOKENS);
        let depths: Vec<_> =
            spans.iter().filter(|span| span.tokens.len() == 1).map(used_pages).collect();
        let part_count = part_count(self.parts_wanted, depths.len());
        let part_pages = pages_per_part(&depths, part_count);

        let (mut singles, mut parts, mut runs, mut chunks) = (vec![], vec![], vec![], vec![]);
        let (mut row, mut pages, mut picks) = (0, 0, vec![]);
        for span in spans {
            let (length, start) = (span.tokens.len() as u32, span.start as u32);
            let record = |first_piece: usize, end: usize| SpanRecord {
                row,
                length,
                start,
                slot: span.slot,
                pages,
                first_piece: first_piece as u32,
                pieces: (end - first_piece) as u32,
                padding: 0,
            };
            if length == 1 {
                let (first, reach) = (parts.len(), part_pages * PAGE_TOKENS);
                parts.extend((0..span.end()).step_by(reach).map(|position| PartRecord {
                    row,
                    pages: pages + (position / PAGE_TOKENS) as u32,
                    positions: reach.min(span.end() - position) as u32,
                    appends: u32::from(position + reach >= span.end()),
                }));
                singles.push(record(first, parts.len()));
            } else {
                let first = chunks.len();
                chunks.resize(first + span.tokens.len().div_ceil(CHUNK_TOKENS), runs.len() as u32);
                runs.push(record(first, chunks.len()));
            }
            row += length;
            pages += used_pages(span) as u32;
            picks.extend(span.picks.iter().zip(row - span.picks.len() as u32..).map(
                |(pick, row)| PickRecord {
                    row,
                    top: pick.top as u32,
                    target: pick.target.unwrap_or(u32::MAX),
                },
            ));
        }
        parts.resize(part_count, PartRecord::zeroed());

        let mut writer = Writer { start: self.start, words, used: 0 };
        Tables {
            token_ids: writer.table(spans.iter().flat_map(|span| span.tokens).copied()),
            coordinates: writer.table(
                spans.iter().flat_map(|span| (0..span.tokens.len()).map(|at| span.coordinate(at))),
            ),
            picks: writer.table(picks),
            singles: writer.table(singles),
            parts: writer.table(parts),
            runs: writer.table(runs.iter().copied()),
            chunks: writer.table(chunks),
            pages: writer
                .table(spans.iter().flat_map(|span| &span.pages[..used_pages(span)]).copied()),
            adjustments: writer.table(adjustments(spans).take(ADJUSTMENTS)),
            run_records: runs,
            words: writer.used,
        }
    }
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
    use ninfer_program::{KvDtype, Pick};

    use super::*;

    const CAPACITY: Capacity = Capacity {
        tokens: 32,
        spans: 32,
        picks: 32,
        context: 131_072,
        pages: 1 << 16,
        slots: 32,
        kv: KvDtype::Bf16,
    };

    fn decode(parts_wanted: usize, starts: &[usize]) -> (Tables, Vec<PartRecord>) {
        let (pages, picks) = (vec![0; CAPACITY.pages_per_span()], [Pick::default()]);
        let span =
            |&start| Span { tokens: &[0], start, pages: &pages, picks: &picks, ..Span::default() };
        let mut words = vec![0; Layout::most_words(&CAPACITY, parts_wanted)];
        let spans: Vec<_> = starts.iter().map(span).collect();
        let tables = Layout { start: Ptr::NULL, parts_wanted }.write(&spans, &mut words);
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
                assert_eq!(own.iter().position(|part| part.appends == 1), Some(own.len() - 1));
                assert!(
                    own.windows(2)
                        .all(|two| (two[1].pages - two[0].pages) * 64 == two[0].positions)
                );
            }
            let (recorded, _) = decode(wanted, &vec![0; sequences]);
            let places =
                |t: Tables| (t.token_ids, t.coordinates, t.picks, t.singles, t.parts, t.pages.ptr);
            assert_eq!(places(tables), places(recorded));
        }
    }

    #[test]
    fn a_deep_sequence_among_shallow_ones_gets_the_spare_parts() {
        let (_, parts) = decode(66, &[5, 32_767, 100]);
        assert_eq!(parts.iter().filter(|part| part.row == 1).count(), 64);
    }
}
