//! Follows a reply's grammar on other threads, while the device runs.
//!
//! Between steps a token is only noted. The guide reads it when the next step's masks are worked out,
//! which is the job of whichever thread first wants them: a worker, or else the back end.

use std::mem::take;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use ninfer_chat::{DraftGuide, Error, Guide, Phase};
use ninfer_engine::{Grammar, TokenMask};

/// As in [`TokenMask::bits`].
type MaskBits = Option<Vec<u32>>;

/// One reply's guide, shared by the reply, its sequence and the workers.
#[derive(Clone, Debug)]
pub(crate) struct SharedGuide(Arc<Mutex<GuideState>>);

#[derive(Debug)]
struct GuideState {
    guide: DraftGuide,
    /// The tokens that the guide has yet to read, each with the phase in which it was drawn.
    unread: Vec<(Phase, u32)>,
    /// The submitted step's masks, until a worker is told of them.
    unstarted: Vec<TokenMask>,
    /// Why a mask has allowed no token.
    failure: Option<Error>,
}

/// The guide as the engine sees it during one phase of the reply.
#[derive(Debug)]
struct PhaseGrammar {
    shared: SharedGuide,
    phase: Phase,
}

impl SharedGuide {
    pub(crate) fn new(guide: Guide) -> Self {
        let guide = DraftGuide::new(guide);
        let state = GuideState { guide, unread: Vec::new(), unstarted: Vec::new(), failure: None };
        Self(Arc::new(Mutex::new(state)))
    }

    /// What masks the draws for as long as the reply stays in `phase`. Reasoning has no masks.
    pub(crate) fn grammar(&self, phase: Phase) -> Option<Box<dyn Grammar>> {
        let grammar = PhaseGrammar { shared: self.clone(), phase };
        (phase != Phase::Reasoning).then(|| Box::new(grammar) as _)
    }

    /// Takes a token that was drawn in `phase`.
    pub(crate) fn push(&self, phase: Phase, token: u32) {
        let mut state = self.lock();
        state.unread.push((phase, token));
        // Free text is quick to read, and the next step may then need no mask.
        if !state.guide.constrains(phase) {
            state.catch_up();
        }
    }

    /// Has a worker start on the masks of the step that has just been submitted.
    pub(crate) fn start_masks(&self) {
        let masks = take(&mut self.lock().unstarted);
        if !masks.is_empty() {
            rayon::spawn(move || masks.iter().for_each(|mask| _ = mask.bits()));
        }
    }

    /// The grammar's own error, if that is why a draw has found no token.
    pub(crate) fn take_failure(&self) -> Option<Error> {
        self.lock().failure.take()
    }

    fn lock(&self) -> MutexGuard<'_, GuideState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Grammar for PhaseGrammar {
    fn allowed_drafts(&mut self, drafts: &[u32]) -> usize {
        let mut state = self.shared.lock();
        state.catch_up();
        state.guide.likely_allowed(drafts)
    }

    fn masks(&mut self, _: usize, drafts: &[u32]) -> Vec<TokenMask> {
        let mut state = self.shared.lock();
        let is_free = state.unread.is_empty() && !state.guide.constrains(self.phase);
        // A draft could open a call.
        if is_free && drafts.is_empty() && state.failure.is_none() {
            return Vec::new();
        }
        // Weak, since the state holds these masks.
        let shared = Arc::downgrade(&self.shared.0);
        let phase = self.phase;
        let rows = 0..=drafts.len();
        let drafts = drafts.to_vec();
        let all = Arc::new(LazyLock::new(move || {
            let shared = shared.upgrade().map(SharedGuide);
            shared.map_or_else(Vec::new, |shared| shared.lock().mask_bits(phase, &drafts))
        }));
        let mask = |row| {
            let all = all.clone();
            TokenMask::lazy(move || all.get(row).cloned().unwrap_or(Some(Vec::new())))
        };
        state.unstarted = rows.map(mask).collect();
        state.unstarted.clone()
    }
}

impl GuideState {
    fn catch_up(&mut self) {
        for (phase, token) in self.unread.drain(..) {
            if self.failure.is_none() {
                self.failure = self.guide.push(phase, token).err();
            }
        }
    }

    /// The bits for the next token, and for the one after each draft. They end where the grammar fails
    /// or forbids a draft.
    fn mask_bits(&mut self, phase: Phase, drafts: &[u32]) -> Vec<MaskBits> {
        // A panic on one of rayon's workers would abort the process. The guide may be left half changed,
        // but the reply then fails.
        let work = AssertUnwindSafe(|| {
            self.catch_up();
            self.failure.take().map_or_else(|| self.guide.masks(phase, drafts), Err)
        });
        let rows = catch_unwind(work)
            .unwrap_or_else(|_| Err(Error::Grammar("an internal fault; please report it".into())));
        rows.unwrap_or_else(|failure| {
            self.failure = Some(failure);
            Vec::new()
        })
    }
}
