//! Finds the best few of many logits.

/// Logits that are compared with the worst of the best at once.
const RUN: usize = 32;

/// A token and its logit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    /// The token id.
    pub token: u32,
    /// Its logit.
    pub logit: f32,
}

impl Candidate {
    /// Orders the best first, and the lower id first on a tie.
    pub fn by_rank(&self, other: &Self) -> std::cmp::Ordering {
        // Adding zero makes -0 and +0 tie.
        (other.logit + 0.0).total_cmp(&(self.logit + 0.0)).then(self.token.cmp(&other.token))
    }

    /// The candidate behind a kernel's sort key, in which a better one is larger: its high half is the
    /// logit's bits in an order-preserving code, and its low half the token's complement.
    pub fn from_key(key: u64) -> Self {
        let ordered = (key >> 32) as u32;
        let bits = if ordered >> 31 == 1 { ordered ^ (1 << 31) } else { !ordered };
        Self { token: !(key as u32), logit: f32::from_bits(bits) }
    }
}

/// The best of the logits that it has been offered, in order.
pub(super) struct Ranking {
    count: usize,
    pub(super) best: Vec<Candidate>,
}

impl Ranking {
    pub(super) fn new(count: usize) -> Self {
        Self { count, best: Vec::with_capacity(count) }
    }

    /// The best `count` of a row.
    pub(super) fn of(logits: &[f32], count: usize) -> Vec<Candidate> {
        let mut ranking = Self::new(count);
        if count > 0 {
            for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
                ranking.offer(first, run);
            }
        }
        ranking.best
    }

    /// Takes the logits of the tokens from `first` on. Tokens must come in rising order.
    pub(super) fn offer(&mut self, first: u32, logits: &[f32]) {
        // A later token never wins a tie, and soon few runs hold anything better. A fold, unlike `any`,
        // is vectorised.
        if let Some(worst) = self.best.get(self.count - 1)
            && !logits.iter().fold(false, |any, &logit| any | (logit > worst.logit))
        {
            return;
        }
        for (token, &logit) in (first..).zip(logits) {
            if self.best.get(self.count - 1).is_none_or(|worst| logit > worst.logit) {
                self.best.truncate(self.count - 1);
                let place = self.best.partition_point(|better| better.logit >= logit);
                self.best.insert(place, Candidate { token, logit });
            }
        }
    }
}
