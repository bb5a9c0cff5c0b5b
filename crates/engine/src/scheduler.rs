//! Shares one step's room among sequences. It handles only integers.

use ninfer_program::Capacity;

/// What one sequence could use of a step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work {
    /// Tokens that wait to be run.
    pub(crate) tokens: usize,
    /// How many of them come before the first that needs a pick. All after it need one too.
    pub(crate) unpicked: usize,
}

/// One span of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    /// The position in the list of work.
    pub(crate) index: usize,
    pub(crate) tokens: usize,
    pub(crate) picks: usize,
}

/// Decoding sequences go first, so that a long prompt never stalls their tokens. Half of what is
/// left goes to the shortest prompts, so that it does not stall those either, and the rest to
/// prompts in the order given, so that none starves.
pub(crate) fn schedule(work: &[Work], capacity: &Capacity) -> Vec<Grant> {
    let (decoding, mut prompts): (Vec<_>, Vec<_>) =
        (0..work.len()).partition(|&i| work[i].tokens <= 1);
    let mut shares = vec![0; work.len()];
    let mut share_out = |order: &[usize], room: usize| {
        order.iter().fold(0, |given, &index| {
            let usable = work[index].tokens.min(work[index].unpicked + capacity.logit_rows);
            let more = (usable - shares[index]).min(room - given);
            shares[index] += more;
            given + more
        })
    };
    let mut shortest = prompts.clone();
    shortest.sort_by_key(|&index| work[index].tokens);
    let mut room = capacity.tokens - share_out(&decoding, capacity.tokens);
    room -= share_out(&shortest, room / 2);
    share_out(&prompts, room);

    // A prompt that is scored would take every pick, so those that need only one go before it.
    prompts.sort_by_key(|&index| work[index].tokens > work[index].unpicked + 1);
    let mut free_picks = capacity.logit_rows;
    let grants = decoding.into_iter().chain(prompts).filter_map(|index| {
        let unpicked = work[index].unpicked;
        let tokens = shares[index].min(unpicked + free_picks);
        let picks = tokens.saturating_sub(unpicked);
        free_picks -= picks;
        (tokens > 0).then_some(Grant { index, tokens, picks })
    });
    grants.take(capacity.spans).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grants(work: &[(usize, usize)], picks: usize) -> Vec<(usize, usize, usize)> {
        let kv = ninfer_program::KvDtype::Bf16;
        let capacity = Capacity {
            tokens: 10,
            spans: 3,
            logit_rows: picks,
            context: 0,
            pages: 0,
            slots: 0,
            drafts: 0,
            kv,
        };
        let work: Vec<_> =
            work.iter().map(|&(tokens, unpicked)| Work { tokens, unpicked }).collect();
        schedule(&work, &capacity).iter().map(|g| (g.index, g.tokens, g.picks)).collect()
    }

    #[test]
    fn decoding_goes_before_a_long_prompt() {
        assert_eq!(grants(&[(99, 98), (0, 0), (1, 0)], 3), [(2, 1, 1), (0, 9, 0)]);
    }

    #[test]
    fn the_oldest_and_the_shortest_prompts_each_get_half() {
        assert_eq!(grants(&[(99, 98), (50, 49), (9, 8)], 3), [(0, 5, 0), (2, 5, 0)]);
    }

    #[test]
    fn short_prompts_share_a_step() {
        assert_eq!(grants(&[(3, 2), (3, 2), (2, 1)], 3), [(0, 3, 1), (1, 3, 1), (2, 2, 1)]);
    }

    #[test]
    fn a_scored_prompt_leaves_a_pick_for_a_later_one() {
        assert_eq!(grants(&[(50, 0), (3, 2)], 3), [(1, 3, 1), (0, 2, 2)]);
    }

    #[test]
    fn scoring_stops_at_the_last_free_pick() {
        assert_eq!(grants(&[(50, 2), (50, 1)], 4), [(0, 6, 4), (1, 1, 0)]);
    }
}
