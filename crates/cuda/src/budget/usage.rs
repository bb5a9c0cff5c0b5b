//! How much of a card the process holds, the driver's part included.

use super::MIB;
use crate::driver::CardProcess;

/// A measurement this far above our own count is of some other process.
const MOST_UNEXPLAINED_BYTES: u64 = 1024 * MIB;

/// What a context takes of a card that runs `resident_threads` at once, at most. It grows with
/// them because each has a stack, and room for its registers when it is pre-empted.
pub(crate) fn estimated_context_bytes(resident_threads: u32) -> u64 {
    32 * MIB + 2304 * u64::from(resident_threads)
}

/// The size of a new context: by the process's own figure, else by the fall in the card's free
/// memory, else by the estimate. Other programs can disturb the figures, so wild ones are ignored.
pub(super) fn context_bytes(own: Option<u64>, fall: Option<u64>, estimate: u64) -> u64 {
    let plausible = |bytes: &u64| (estimate / 2..=2 * estimate + 256 * MIB).contains(bytes);
    own.filter(plausible).or(fall.filter(plausible)).unwrap_or(estimate)
}

/// The id under which NVML lists this process: the one that appeared as it made its context. In a
/// container that is not `own_pid`, which may even be the listed id of another process.
pub(super) fn listed_pid(
    before: &[CardProcess],
    after: &[CardProcess],
    own_pid: u32,
) -> Option<u32> {
    let is_new = |pid: &u32| before.iter().all(|process| process.pid != *pid);
    let new: Vec<u32> = after.iter().map(|process| process.pid).filter(is_new).collect();
    match new[..] {
        [only] => Some(only),
        _ => new.contains(&own_pid).then_some(own_pid),
    }
}

/// The memory of the process with that id, unless several have it, as in some sandboxes.
pub(super) fn listed_bytes(processes: &[CardProcess], pid: u32) -> Option<u64> {
    let mut matches = processes.iter().filter(|process| process.pid == pid);
    matches.next().filter(|_| matches.next().is_none()).map(|process| process.bytes)
}

/// What the process holds of a card, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    pub(super) context: u64,
    pub(super) allocated: u64,
    /// The upper bound on the loaded programs' kernel code, graphs and page tables.
    pub(super) driver: u64,
    /// All of it, as the system reports it.
    pub(super) measured: Option<u64>,
}

impl Usage {
    pub(super) fn total(&self) -> u64 {
        let least = self.context + self.allocated;
        let counted = least + self.driver;
        // Windows may leave out what it has paged out or not yet backed, which steps will need.
        let believed = |bytes: &u64| (least..=counted + MOST_UNEXPLAINED_BYTES).contains(bytes);
        self.measured.filter(believed).unwrap_or(counted)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn listed(pids: &[u32]) -> Vec<CardProcess> {
        pids.iter().map(|&pid| CardProcess { pid, bytes: pid.into() }).collect()
    }

    #[test]
    fn the_estimate_just_covers_an_h100s_context() {
        assert!((620..650).contains(&(estimated_context_bytes(132 * 2048) / MIB)));
    }

    #[test]
    fn a_context_is_measured_unless_another_program_disturbed_the_figure() {
        for (own, fall, expected) in [
            (Some(520), Some(4000), 520),
            (None, Some(530), 530),
            (Some(0), Some(700), 700),
            (None, Some(4000), 626),
            (None, Some(20), 626),
            (None, None, 626),
        ] {
            let bytes = |mib: Option<u64>| mib.map(|mib| mib * MIB);
            assert_eq!(context_bytes(bytes(own), bytes(fall), 626 * MIB), expected * MIB);
        }
    }

    #[test]
    fn the_process_is_the_newcomer_whatever_its_own_id() {
        let pid = |before, after| listed_pid(&listed(before), &listed(after), 7);
        assert_eq!(pid(&[7, 8], &[7, 9000]), Some(9000));
        assert_eq!(pid(&[8], &[8, 9, 7]), Some(7));
        assert_eq!(pid(&[7], &[7, 8, 9]), None);
        assert_eq!(pid(&[7], &[7]), None);
        assert_eq!(listed_bytes(&listed(&[1, 2]), 2), Some(2));
        assert_eq!(listed_bytes(&listed(&[1, 1]), 1), None);
    }

    #[test]
    fn a_measurement_replaces_the_count_if_it_can_be_ours() {
        let total = |measured: Option<u64>| {
            let measured = measured.map(|mib| mib * MIB);
            let usage =
                Usage { context: 500 * MIB, allocated: 8000 * MIB, driver: 100 * MIB, measured };
            usage.total() / MIB
        };
        let measured = [None, Some(8530), Some(8700), Some(600), Some(20_000)];
        assert_eq!(measured.map(total), [8600, 8530, 8700, 8600, 8600]);
    }
}
