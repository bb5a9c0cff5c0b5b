//! The last few measurements of one thing.

/// Timings have outliers, all on the slow side: a page fault, a stopped terminal, another program.
/// So the typical one is a median, and of two in the middle it is the lower.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recent<T, const N: usize> {
    samples: [T; N],
    /// How many there have been in all.
    count: usize,
}

impl<T: Copy, const N: usize> Recent<T, N> {
    pub(crate) fn new(first: T) -> Self {
        Self { samples: [first; N], count: 1 }
    }

    pub(crate) fn push(&mut self, sample: T) {
        self.samples[self.count % N] = sample;
        self.count += 1;
    }

    pub(crate) fn count(&self) -> usize {
        self.count
    }

    pub(crate) fn median_by(&self, cost: impl Fn(&T) -> f64) -> T {
        let mut samples = self.samples;
        let kept = &mut samples[..self.count.min(N)];
        kept.sort_unstable_by(|a, b| cost(a).total_cmp(&cost(b)));
        kept[(kept.len() - 1) / 2]
    }
}

impl<const N: usize> Recent<f64, N> {
    pub(crate) fn median(&self) -> f64 {
        self.median_by(|&sample| sample)
    }
}
