//! Sequences of steps, such as an engine would take.

use ninfer_program::{PAGE_TOKENS, Pass};

/// What to do to a loaded program.
#[derive(Default)]
pub(crate) struct Script {
    pub(crate) events: Vec<Event>,
    /// Where each sequence's next span goes.
    pub(crate) next: Vec<Next>,
    /// Whether tokens have RoPE coordinates that differ from their positions.
    pub(crate) spatial: bool,
    /// The questions that picks take in turn. Without any, each asks for its whole row.
    pub(crate) questions: Vec<Question>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Next {
    start: usize,
    accepted: usize,
}

/// An owned [`LogitsRequest`].
#[derive(Default)]
pub(crate) struct Question {
    pub(crate) adjustments: Vec<(u32, f32)>,
    pub(crate) top: usize,
    pub(crate) target: Option<u32>,
    pub(crate) all_logits: bool,
}

pub(crate) enum Event {
    Step(Pass, Vec<Part>),
    /// Moves a sequence to the host, and back to other pages.
    Swap {
        sequence: usize,
        pages: usize,
    },
    Fork {
        from: usize,
        to: usize,
        pages: usize,
    },
}

/// One span.
#[derive(Clone, Copy, Default)]
pub(crate) struct Part {
    pub(crate) sequence: usize,
    pub(crate) start: usize,
    pub(crate) tokens: usize,
    pub(crate) picks: usize,
    pub(crate) drafts: usize,
    pub(crate) accepted: usize,
    pub(crate) recall: usize,
}

impl Script {
    /// One span of each length, then twice a step of each number of one-token spans: back ends
    /// choose kernels by the number of rows, and may replay a recorded step.
    pub(crate) fn rows(lengths: &[usize], batches: &[usize]) -> Self {
        let script = Self::default();
        let script = lengths.iter().fold(script, |script, &n| script.restart(0).step(&[(0, n)]));
        batches.iter().fold(script, |script, &batch| script.decode(batch, 2))
    }

    /// A step of `(sequence, tokens)` spans that picks every token.
    pub(crate) fn step(self, spans: &[(usize, usize)]) -> Self {
        self.picking(&spans.iter().map(|&(sequence, n)| (sequence, n, n)).collect::<Vec<_>>())
    }

    /// A step of `(sequence, tokens, picks)` spans.
    pub(crate) fn picking(mut self, spans: &[(usize, usize, usize)]) -> Self {
        let parts = spans
            .iter()
            .map(|&(sequence, tokens, picks)| Part { picks, ..self.part(sequence, tokens) });
        let parts = parts.collect();
        self.events.push(Event::Step(Pass::Main, parts));
        self
    }

    /// A step of `(sequence, tokens, drafts, kept)` spans: the drafts follow the tokens, and the
    /// sequence goes on after `kept` of them. Every token is picked.
    pub(crate) fn verify(mut self, spans: &[(usize, usize, usize, usize)]) -> Self {
        let parts = spans.iter().map(|&(sequence, tokens, drafts, kept)| {
            let part = self.part(sequence, tokens + drafts);
            *self.next(sequence) = Next { start: part.start + tokens + kept, accepted: kept };
            Part { picks: part.tokens, drafts, ..part }
        });
        let parts = parts.collect();
        self.events.push(Event::Step(Pass::Main, parts));
        self
    }

    /// A step of the draft pass, with spans of `[sequence, start, tokens, picks, recall]`.
    pub(crate) fn draft(mut self, spans: &[[usize; 5]]) -> Self {
        let parts = spans.iter().map(|&[sequence, start, tokens, picks, recall]| Part {
            sequence,
            start,
            tokens,
            picks,
            recall,
            ..Part::default()
        });
        self.events.push(Event::Step(Pass::Mtp, parts.collect()));
        self
    }

    /// Sends a sequence to the host and back, if the back end spills.
    pub(crate) fn spill(mut self, sequence: usize) -> Self {
        let pages = self.next(sequence).start.div_ceil(PAGE_TOKENS);
        self.events.push(Event::Swap { sequence, pages });
        self
    }

    /// Steps of one token for each of the first `sequences`, in an order that rotates.
    pub(crate) fn decode(self, sequences: usize, steps: usize) -> Self {
        (0..steps).fold(self, |script, step| {
            script.step(&(0..sequences).map(|i| ((i + step) % sequences, 1)).collect::<Vec<_>>())
        })
    }

    /// Starts a sequence again, over what it left in its pages and slot.
    pub(crate) fn restart(mut self, sequence: usize) -> Self {
        *self.next(sequence) = Next::default();
        self
    }

    /// Makes `to` a copy of `from`, which has just filled a page, sharing its pages.
    pub(crate) fn fork(mut self, from: usize, to: usize) -> Self {
        let length = self.next(from).start;
        assert!(length.is_multiple_of(PAGE_TOKENS), "only whole pages can be shared");
        *self.next(to) = self.next[from];
        self.events.push(Event::Fork { from, to, pages: length / PAGE_TOKENS });
        self
    }

    pub(crate) fn spatial(self, spatial: bool) -> Self {
        Self { spatial, ..self }
    }

    pub(crate) fn asking(self, questions: Vec<Question>) -> Self {
        Self { questions, ..self }
    }

    fn part(&mut self, sequence: usize, tokens: usize) -> Part {
        let Next { start, accepted } = *self.next(sequence);
        *self.next(sequence) = Next { start: start + tokens, accepted: 0 };
        Part { sequence, start, tokens, accepted, ..Part::default() }
    }

    fn next(&mut self, sequence: usize) -> &mut Next {
        self.next.resize(self.next.len().max(sequence + 1), Next::default());
        &mut self.next[sequence]
    }
}
