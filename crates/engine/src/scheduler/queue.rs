//! The sequences that wait, and whose turn it is.
//!
//! The engine is shared among groups, however many sequences each has. The next turn goes to the
//! group with the fewest running, and equals take turns. A group that runs two more than a waiting one
//! has a surplus, and gives one up. So it always keeps one, and never starves.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use crate::request::{GroupId, SequenceId, SequenceRequest};
use crate::sequence::Sequence;

/// A sequence that waits.
pub(super) enum Waiting {
    /// It has yet to start. It stays a request until then, since the choices of a group share their
    /// prompt, and a sequence has a copy of its own.
    New { id: SequenceId, request: Box<SequenceRequest> },
    /// It has run, and goes on where it stopped.
    Preempted(Box<Sequence>),
}

impl Waiting {
    fn id(&self) -> SequenceId {
        match self {
            Self::New { id, .. } => *id,
            Self::Preempted(sequence) => sequence.id,
        }
    }
}

struct SequenceGroup {
    id: GroupId,
    /// Its sequences' ids, which are consecutive.
    members: Range<u64>,
    /// How many of its sequences run.
    running: usize,
    /// Those that were pre-empted come first.
    waiting: VecDeque<Waiting>,
    /// When it stops waiting for its first sequence to start.
    deadline: Option<Instant>,
    /// It waits for a shared prefix, and lets the others pass until the next round.
    is_passed_over: bool,
}

/// The groups that have a sequence still to finish, in the order of their turns.
#[derive(Default)]
pub(super) struct WaitingQueue {
    groups: Vec<SequenceGroup>,
    next_id: u64,
}

impl WaitingQueue {
    /// The number of sequences that wait.
    pub(super) fn len(&self) -> usize {
        self.groups.iter().map(|group| group.waiting.len()).sum()
    }

    pub(super) fn add_group(
        &mut self,
        requests: Vec<SequenceRequest>,
        deadline: Option<Instant>,
    ) -> Vec<SequenceId> {
        let id = GroupId(self.next_id);
        let mut waiting = VecDeque::new();
        for request in requests {
            waiting
                .push_back(Waiting::New { id: SequenceId(self.next_id), request: request.into() });
            self.next_id += 1;
        }
        let ids = waiting.iter().map(Waiting::id).collect();
        if !waiting.is_empty() {
            self.groups.push(SequenceGroup {
                id,
                members: id.0..self.next_id,
                running: 0,
                waiting,
                deadline,
                is_passed_over: false,
            });
        }
        ids
    }

    /// Gives the groups that were passed over their turns again.
    pub(super) fn begin_round(&mut self) {
        for group in &mut self.groups {
            group.is_passed_over = false;
        }
    }

    /// The group whose turn it is. Among equals, one that was pre-empted goes before new arrivals.
    pub(super) fn next_group(&self) -> Option<GroupId> {
        let ready = (self.groups.iter()).filter(|it| !it.waiting.is_empty() && !it.is_passed_over);
        let is_new = |group: &SequenceGroup| matches!(group.waiting[0], Waiting::New { .. });
        ready.min_by_key(|group| (group.running, is_new(group))).map(|group| group.id)
    }

    /// The sequence that [`pop`](Self::pop) would give.
    pub(super) fn peek(&self, id: GroupId) -> &Waiting {
        &self.groups[self.position(id)].waiting[0]
    }

    /// Takes out a group's next sequence, which from now on counts as running.
    pub(super) fn pop(&mut self, id: GroupId) -> Waiting {
        let group = self.group_mut(id);
        group.running += 1;
        group.deadline = None;
        group.waiting.pop_front().expect("it is the turn of a group that waits")
    }

    pub(super) fn pass_over(&mut self, id: GroupId) {
        self.group_mut(id).is_passed_over = true;
    }

    pub(super) fn push_preempted(&mut self, sequence: Sequence) {
        let group = self.group_mut(sequence.group);
        group.running -= 1;
        group.waiting.push_front(Waiting::Preempted(Box::new(sequence)));
    }

    /// The group that should give up a running sequence for this one, if any should.
    pub(super) fn group_with_surplus(&self, id: GroupId) -> Option<GroupId> {
        let own = self.groups[self.position(id)].running;
        let largest = self.groups.iter().max_by_key(|group| group.running)?;
        (largest.running >= own + 2).then_some(largest.id)
    }

    /// Notes that one of a group's running sequences has finished, which also ends the group's turn.
    pub(super) fn note_finished(&mut self, id: GroupId) {
        let mut group = self.groups.remove(self.position(id));
        group.running -= 1;
        if group.running + group.waiting.len() > 0 {
            self.groups.push(group);
        }
    }

    /// The group of a sequence, unless all of that group has finished.
    pub(super) fn group_of(&self, id: SequenceId) -> Option<GroupId> {
        self.groups.iter().find(|group| group.members.contains(&id.0)).map(|group| group.id)
    }

    /// Forgets those of a group's waiting sequences that `is_unwanted` names.
    pub(super) fn remove(&mut self, id: GroupId, is_unwanted: impl Fn(SequenceId) -> bool) {
        let index = self.position(id);
        let group = &mut self.groups[index];
        group.waiting.retain(|waiting| !is_unwanted(waiting.id()));
        if group.running + group.waiting.len() == 0 {
            self.groups.remove(index);
        }
    }

    /// Forgets the groups whose deadlines have passed, and returns their sequences. One that waits for
    /// a shared prefix is not waiting for room, and stays.
    pub(super) fn remove_overdue(&mut self) -> Vec<SequenceId> {
        let now = Instant::now();
        let overdue = self.groups.extract_if(.., |group| {
            !group.is_passed_over && group.deadline.is_some_and(|deadline| deadline <= now)
        });
        overdue.flat_map(|group| group.waiting).map(|waiting| waiting.id()).collect()
    }

    pub(super) fn preempted(&self) -> impl Iterator<Item = &Sequence> {
        self.groups.iter().flat_map(|group| {
            group.waiting.iter().map_while(|waiting| match waiting {
                Waiting::Preempted(sequence) => Some(&**sequence),
                Waiting::New { .. } => None,
            })
        })
    }

    pub(super) fn preempted_mut(&mut self) -> impl Iterator<Item = &mut Sequence> {
        self.groups.iter_mut().flat_map(|group| {
            group.waiting.iter_mut().map_while(|waiting| match waiting {
                Waiting::Preempted(sequence) => Some(&mut **sequence),
                Waiting::New { .. } => None,
            })
        })
    }

    fn group_mut(&mut self, id: GroupId) -> &mut SequenceGroup {
        let index = self.position(id);
        &mut self.groups[index]
    }

    fn position(&self, id: GroupId) -> usize {
        self.groups.iter().position(|group| group.id == id).expect("the group has a sequence")
    }
}
