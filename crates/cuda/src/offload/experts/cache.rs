//! Which experts are on the card, and what becomes of a miss.
//!
//! Each expert has a score: its uses, which count for less as they age. The card keeps those that
//! score highest. Layers whose experts are alike share a *pool* of slots, so a layer whose routing is
//! spread widely gets more of them.

use std::collections::BTreeSet;
use std::ops::Range;

use ninfer_program::ExpertCacheStats;

use crate::offload::fetch::ABSENT;
use crate::offload::rates::Costs;

/// The tokens after which a use counts half.
const HALF_LIFE: f32 = 256.0;
/// The most tokens that a step counts as, so that a prompt does not erase what replies have used.
const MAX_STEP_TOKENS: usize = 64;
/// Scores are scaled down when a new use counts this much.
const MAX_WEIGHT: f32 = 1e12;
/// About how many times faster a card reads its own memory than the link fills it.
const CARD_OVER_LINK: f64 = 16.0;

/// Puts an expert in a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Upload {
    /// Its number in its layer.
    pub(super) expert: u32,
    pub(super) slot: u32,
    /// Its key, which numbers it among the experts of all layers.
    pub(super) admitted: u32,
    /// The key of the expert that had the slot, or [`ABSENT`].
    pub(super) evicted: u32,
}

/// What may be done with one layer's misses.
#[derive(Clone, Copy)]
pub(super) enum MissRule<'a> {
    /// The step is too large for the processor.
    UploadAll,
    /// Upload at most `most_uploads` of them, and leave the others to the processor.
    Share { costs: &'a Costs, is_pinned: bool, most_uploads: usize },
}

/// How a layer is served in one step.
#[derive(Debug, Default)]
pub(super) struct LayerPlan {
    /// Whether any chosen expert was not on the card.
    pub(super) has_missed: bool,
    /// In the order of their experts.
    pub(super) uploads: Vec<Upload>,
}

struct Pool {
    /// The key of each slot's expert.
    tenants: Vec<u32>,
    /// The bits of each slot's score, which sort as it does, and the slot.
    by_score: BTreeSet<(u32, u32)>,
}

struct Layer {
    pool: usize,
    keys: Range<usize>,
}

pub(super) struct ExpertCache {
    layers: Vec<Layer>,
    pools: Vec<Pool>,
    /// By key. The card has a copy, which the uploads keep up to date.
    slots: Vec<u32>,
    scores: Vec<f32>,
    /// What a use in a step of one token adds now. It grows, in place of all scores shrinking.
    weight: f32,
    /// What one in the current step adds.
    step_weight: f32,
    /// The tokens that have chosen each expert of the layer in hand.
    uses: Vec<u32>,
    stats: ExpertCacheStats,
}

impl ExpertCache {
    /// An empty cache. Each layer has a pool and a number of experts, which that pool's slots must
    /// hold.
    pub(super) fn new(layers: impl Iterator<Item = (usize, usize)>, slots: &[usize]) -> Self {
        let mut keys = 0;
        let place = |(pool, experts): (usize, usize)| {
            assert!(experts <= slots[pool]);
            keys += experts;
            Layer { pool, keys: keys - experts..keys }
        };
        let layers = layers.map(place).collect();
        let pool = |&count: &usize| Pool {
            tenants: vec![ABSENT; count],
            by_score: (0..count as u32).map(|slot| (0, slot)).collect(),
        };
        Self {
            layers,
            pools: slots.iter().map(pool).collect(),
            slots: vec![ABSENT; keys],
            scores: vec![0.0; keys],
            weight: 1.0,
            step_weight: 1.0,
            uses: Vec::new(),
            stats: ExpertCacheStats::default(),
        }
    }

    /// Gives a layer its even share of an empty pool. Any experts are better there than none.
    pub(super) fn fill(&mut self, layer: usize) -> Vec<Upload> {
        let Layer { pool, keys } = &self.layers[layer];
        let waiting = self.layers[layer..].iter().filter(|other| other.pool == *pool).count();
        let tenants = &mut self.pools[*pool].tenants;
        let first_free = tenants.partition_point(|&tenant| tenant != ABSENT);
        let share = ((tenants.len() - first_free) / waiting).min(keys.len());
        let admit = |expert: usize| {
            let (slot, key) = (first_free + expert, keys.start + expert);
            tenants[slot] = key as u32;
            self.slots[key] = slot as u32;
            Upload {
                expert: expert as u32,
                slot: slot as u32,
                admitted: key as u32,
                evicted: ABSENT,
            }
        };
        (0..share).map(admit).collect()
    }

    /// Ages the scores.
    pub(super) fn begin_step(&mut self, tokens: usize) {
        let counted = tokens.min(MAX_STEP_TOKENS) as f32;
        self.weight *= (counted / HALF_LIFE).exp2();
        if self.weight > MAX_WEIGHT {
            self.rescale();
        }
        self.step_weight = self.weight * counted / tokens as f32;
    }

    pub(super) fn is_resident(&self, layer: usize, expert: u32) -> bool {
        self.slots[self.layers[layer].keys.start + expert as usize] != ABSENT
    }

    pub(super) fn stats(&self) -> ExpertCacheStats {
        self.stats
    }

    /// Counts the experts that the step's tokens have `chosen`, and decides which misses to upload.
    /// Those that are not resident afterwards are the processor's.
    pub(super) fn plan(
        &mut self,
        layer: usize,
        chosen: impl Iterator<Item = u32>,
        rule: MissRule<'_>,
    ) -> LayerPlan {
        let Layer { pool, keys } = &self.layers[layer];
        let (pool, keys) = (*pool, keys.clone());
        self.uses.clear();
        self.uses.resize(keys.len(), 0);
        let mut used = Vec::new();
        for expert in chosen {
            if self.uses[expert as usize] == 0 {
                used.push(expert as usize);
            }
            self.uses[expert as usize] += 1;
        }
        let mut misses = Vec::new();
        for &expert in &used {
            let key = keys.start + expert;
            let before = self.scores[key];
            self.scores[key] += self.uses[expert] as f32 * self.step_weight;
            match self.slots[key] {
                ABSENT => misses.push(expert),
                slot => {
                    self.pools[pool].rescore(slot, before, self.scores[key]);
                    self.stats.hits += u64::from(self.uses[expert]);
                }
            }
        }
        if misses.is_empty() {
            return LayerPlan::default();
        }

        let score = |expert: &usize| self.scores[keys.start + expert];
        misses.sort_by(|a, b| score(b).total_cmp(&score(a)));
        let mut uploads = self.choose_uploads(layer, &misses, used.len() - misses.len(), rule);
        uploads.sort_by_key(|upload| upload.expert);
        let missed: u32 = misses.iter().map(|&expert| self.uses[expert]).sum();
        let uploaded: u32 = uploads.iter().map(|upload| self.uses[upload.expert as usize]).sum();
        self.stats.uploaded += u64::from(uploaded);
        self.stats.computed_on_host += u64::from(missed - uploaded);
        for upload in &uploads {
            self.admit(pool, upload);
        }
        LayerPlan { has_missed: true, uploads }
    }

    /// A miss is uploaded if that shortens this step, or if the expert will be used enough more than
    /// the one that it evicts to repay the upload. `misses` has the highest score first.
    fn choose_uploads(
        &self,
        layer: usize,
        misses: &[usize],
        hits: usize,
        rule: MissRule<'_>,
    ) -> Vec<Upload> {
        let Layer { pool, keys } = &self.layers[layer];
        let pool = &self.pools[*pool];
        let is_in_use = |key: usize| keys.contains(&key) && self.uses[key - keys.start] > 0;
        let tenant = |&&(_, slot): &&(u32, u32)| pool.tenants[slot as usize];
        let unused = pool.by_score.iter().filter(|entry| !is_in_use(tenant(entry) as usize));
        // A long step would have to upload again whatever it evicted from a layer still to come.
        let is_long = matches!(rule, MissRule::UploadAll);
        let is_ahead = |key: u32| is_long && key != ABSENT && key as usize >= keys.end;
        let behind = unused.clone().filter(|entry| !is_ahead(tenant(entry)));
        let mut victims = behind.chain(unused.filter(|entry| is_ahead(tenant(entry)))).peekable();
        let mut lanes = Lanes::new(rule, hits, misses.iter().map(|&expert| self.uses[expert]));
        let mut uploads = Vec::new();
        for &expert in misses {
            let &&(victim_score, slot) = victims.peek().expect("a pool holds a whole layer");
            let key = keys.start + expert;
            let extra_uses = (self.scores[key] - f32::from_bits(victim_score)) / self.weight;
            if lanes.take_upload(self.uses[expert], extra_uses.into()) {
                victims.next();
                let evicted = pool.tenants[slot as usize];
                uploads.push(Upload { expert: expert as u32, slot, admitted: key as u32, evicted });
            }
        }
        uploads
    }

    fn admit(&mut self, pool: usize, &Upload { slot, admitted, evicted, .. }: &Upload) {
        let mut before = 0.0;
        if evicted != ABSENT {
            self.slots[evicted as usize] = ABSENT;
            before = self.scores[evicted as usize];
        }
        self.slots[admitted as usize] = slot;
        self.pools[pool].tenants[slot as usize] = admitted;
        self.pools[pool].rescore(slot, before, self.scores[admitted as usize]);
    }

    fn rescale(&mut self) {
        for score in &mut self.scores {
            *score /= self.weight;
        }
        self.weight = 1.0;
        for Pool { tenants, by_score } in &mut self.pools {
            let bits =
                |&key: &u32| self.scores.get(key as usize).map_or(0, |score| score.to_bits());
            *by_score = tenants.iter().map(bits).zip(0..).collect();
        }
    }
}

impl Pool {
    fn rescore(&mut self, slot: u32, before: f32, after: f32) {
        self.by_score.remove(&(before.to_bits(), slot));
        self.by_score.insert((after.to_bits(), slot));
    }
}

/// The time that the card and the processor, which work at once, each take for a layer. It is in
/// seconds for each byte of an expert.
struct Lanes<'a> {
    rule: MissRule<'a>,
    card: f64,
    processor: f64,
    uploads: usize,
}

impl<'a> Lanes<'a> {
    /// At first every miss, of which `misses` has the tokens, is the processor's.
    fn new(rule: MissRule<'a>, hits: usize, misses: impl Iterator<Item = u32>) -> Self {
        let mut lanes = Self { rule, card: 0.0, processor: 0.0, uploads: 0 };
        if let MissRule::Share { costs, is_pinned, .. } = rule {
            let hit = if is_pinned { costs.pinned_upload / CARD_OVER_LINK } else { 0.0 };
            lanes.card = hits as f64 * hit;
            lanes.processor = misses.map(|tokens| costs.compute(tokens as usize)).sum();
        }
        lanes
    }

    /// Moves a miss to the card, if that is better. Its `extra_uses` are those that it has lately had
    /// beyond the victim's, and it is expected to have as many again.
    fn take_upload(&mut self, tokens: u32, extra_uses: f64) -> bool {
        let MissRule::Share { costs, is_pinned, most_uploads } = self.rule else { return true };
        let upload = costs.upload(is_pinned);
        let card = self.card + upload;
        // The thread that copies pageable weights is one that would compute.
        let copying = if is_pinned { 0.0 } else { upload };
        let processor = self.processor - costs.compute(tokens as usize) + copying;
        let delay = card.max(processor) - self.card.max(self.processor);
        // The use in hand is no evidence, or every miss would evict an expert that is as good.
        let saving = (extra_uses - 1.0).max(0.0) * upload.min(costs.first_row);
        let is_better = delay < saving && self.uploads < most_uploads;
        if is_better {
            *self = Self { card, processor, uploads: self.uploads + 1, ..*self };
        }
        is_better
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::OffloadRates;

    const LAYERS: usize = 4;
    const EXPERTS: usize = 64;

    fn filled(slots: usize) -> ExpertCache {
        let mut cache = ExpertCache::new([(0, EXPERTS); LAYERS].into_iter(), &[slots]);
        for layer in 0..LAYERS {
            cache.fill(layer);
        }
        cache
    }

    fn share(costs: &Costs) -> MissRule<'_> {
        MissRule::Share { costs, is_pinned: true, most_uploads: usize::MAX }
    }

    /// How many of a first token's eight misses are uploaded.
    fn uploads_of_eight(link: f64, processor: f64) -> usize {
        let costs = OffloadRates { link, processor }.into();
        let mut cache = filled(EXPERTS);
        cache.begin_step(1);
        cache.plan(0, 40..48, share(&costs)).uploads.len()
    }

    #[test]
    fn misses_are_shared_in_proportion_to_the_rates() {
        assert_eq!(uploads_of_eight(55.0, 55.0), 4);
        assert_eq!(uploads_of_eight(25.0, 75.0), 2);
        assert_eq!(uploads_of_eight(12.0, 80.0), 1);
        assert_eq!(uploads_of_eight(3.0, 80.0), 0);
        assert_eq!(uploads_of_eight(55.0, 5.0), 8);
    }

    #[test]
    fn the_experts_in_most_use_come_to_the_card_even_over_a_slow_link() {
        let costs = OffloadRates { link: 6.0, processor: 60.0 }.into();
        let mut cache = filled(EXPERTS);
        let mut rng = fastrand::Rng::with_seed(0);
        // Long enough for the scores to be rescaled, and then with other favourites.
        for (favourites, tokens) in [(48..60, 12_000), (20..32, 2000)] {
            let mut before = cache.stats();
            for token in 0..tokens {
                if token == tokens - 500 {
                    before = cache.stats();
                }
                cache.begin_step(1);
                for layer in 0..LAYERS {
                    let chosen = [rng.u32(favourites.clone()), rng.u32(..EXPERTS as u32)];
                    cache.plan(layer, chosen.into_iter(), share(&costs));
                }
            }
            let is_kept = |layer| favourites.clone().all(|expert| cache.is_resident(layer, expert));
            assert!((0..LAYERS).all(is_kept));
            let late = cache.stats() - before;
            assert!(late.hit_rate() > Some(0.6) && late.uploaded < 40, "{late:?}");
        }
    }

    #[test]
    fn a_prompt_uploads_little_more_than_the_card_lacks() {
        let mut cache = ExpertCache::new([(0, EXPERTS); 20].into_iter(), &[10 * EXPERTS]);
        for layer in 0..20 {
            cache.fill(layer);
        }
        for _ in 0..3 {
            cache.begin_step(4096);
            let mut plan = |layer| cache.plan(layer, 0..EXPERTS as u32, MissRule::UploadAll);
            let uploads: usize = (0..20).map(|layer| plan(layer).uploads.len()).sum();
            assert!(uploads <= 11 * EXPERTS, "{uploads}");
        }
    }

    #[test]
    fn the_cards_table_follows_and_no_expert_in_use_is_evicted() {
        let mut rng = fastrand::Rng::with_seed(1);
        let layers = [(0, 8), (1, 5), (0, 8), (1, 5), (0, 8)];
        let first_keys = [0, 8, 13, 21, 26];
        let mut cache = ExpertCache::new(layers.into_iter(), &[8, 7]);
        let mut on_card = [[ABSENT; 8]; 2];
        for step in 0..2000 {
            let tokens = rng.usize(1..100);
            let costs = OffloadRates { link: 1.0 + 60.0 * rng.f64(), processor: 30.0 }.into();
            let most_uploads = rng.usize(..4);
            let shared = MissRule::Share { costs: &costs, is_pinned: rng.bool(), most_uploads };
            let rule = if tokens > 50 { MissRule::UploadAll } else { shared };
            cache.begin_step(tokens);
            for (layer, (pool, experts)) in layers.into_iter().enumerate() {
                let chosen: Vec<_> =
                    (0..rng.usize(1..12)).map(|_| rng.u32(..experts as u32)).collect();
                let hits: Vec<_> = chosen.iter().map(|&it| cache.is_resident(layer, it)).collect();
                let plan = cache.plan(layer, chosen.iter().copied(), rule);
                assert_eq!(plan.has_missed, hits.contains(&false));
                assert!(tokens > 50 || plan.uploads.len() <= most_uploads);
                for upload in plan.uploads {
                    let tenant = &mut on_card[pool][upload.slot as usize];
                    assert_eq!(std::mem::replace(tenant, upload.admitted), upload.evicted);
                }
                for (expert, was_hit) in chosen.into_iter().zip(hits) {
                    let is_there = on_card[pool].contains(&(first_keys[layer] + expert));
                    assert_eq!(cache.is_resident(layer, expert), is_there);
                    assert!(is_there || (!was_hit && tokens <= 50), "in step {step}");
                }
            }
        }
    }
}
