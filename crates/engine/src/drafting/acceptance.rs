//! How likely a draft token is to be right.

/// Where a guess comes from. Guesses of one kind are about equally good.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GuessKind {
    /// A look-up, after this many tokens that have matched.
    Ngram { matched: usize },
    /// The MTP head, after this many guesses of its own.
    Mtp { earlier: usize },
}

/// The chances before anything is known: of a look-up after 3, 4, 6 and 10 tokens, and of the head's
/// first guess and its later ones. The head's are hopeful, since it is measured only while it runs.
const PRIORS: [f64; 6] = [0.3, 0.45, 0.65, 0.85, 0.7, 0.6];
const FIRST_MTP_KIND: usize = 4;
/// A prior counts for this many guesses. With fewer, a short run of bad luck would stop a good head.
const PRIOR_GUESSES: f64 = 8.0;
/// About so many of the latest guesses count, for one sequence and for all together.
const OWN_MEMORY: f64 = 24.0;
const SHARED_MEMORY: f64 = 96.0;
/// While the head rests, what is known of it fades over about so many steps. Then it is tried again.
const FADING_STEPS: f64 = 192.0;

impl GuessKind {
    fn index(self) -> usize {
        match self {
            Self::Ngram { matched: ..4 } => 0,
            Self::Ngram { matched: 4..6 } => 1,
            Self::Ngram { matched: 6..10 } => 2,
            Self::Ngram { .. } => 3,
            Self::Mtp { earlier } => FIRST_MTP_KIND + earlier.min(1),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    right: f64,
    all: f64,
}

impl Tally {
    fn fade(&mut self, memory: f64) {
        self.right -= self.right / memory;
        self.all -= self.all / memory;
    }

    fn add(&mut self, is_right: bool, memory: f64) {
        self.fade(memory);
        self.right += f64::from(u8::from(is_right));
        self.all += 1.0;
    }

    fn chance(&self, prior: f64) -> f64 {
        (self.right + PRIOR_GUESSES * prior) / (self.all + PRIOR_GUESSES)
    }
}

/// How the guesses of one sequence have fared, or those of all. The latter is the former's prior.
///
/// A guess need not be verified to be counted: the text that follows shows whether it was right.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Acceptance([Tally; PRIORS.len()]);

impl Acceptance {
    pub(crate) fn record(&mut self, shared: &mut Self, kind: GuessKind, is_right: bool) {
        self.0[kind.index()].add(is_right, OWN_MEMORY);
        shared.0[kind.index()].add(is_right, SHARED_MEMORY);
    }

    /// For each of a run of guesses, the chance that it and all before it are right.
    pub(crate) fn chances(&self, shared: &Self, run: impl Iterator<Item = GuessKind>) -> Vec<f64> {
        let mut so_far = 1.0;
        let chances = run.map(GuessKind::index).map(|kind| {
            so_far *= self.0[kind].chance(shared.0[kind].chance(PRIORS[kind]));
            so_far
        });
        chances.collect()
    }

    /// The most guesses to ask of the head in a row: one, and one for each that was lately right. So
    /// it takes little to find out that a head is of no use.
    pub(crate) fn most_mtp_guesses(&self) -> usize {
        1 + self.0[FIRST_MTP_KIND..].iter().map(|tally| tally.right).sum::<f64>().round() as usize
    }

    /// Call it for each step in which the head rests.
    pub(crate) fn fade_mtp(&mut self) {
        for tally in &mut self.0[FIRST_MTP_KIND..] {
            tally.fade(FADING_STEPS);
        }
    }
}
