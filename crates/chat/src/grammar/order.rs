//! The orders in which an object's members may come.

use std::collections::HashMap;

use super::lark::{Rules, either};

/// A parametric rule carries 64 bits: one for each member that has come, and perhaps a counter.
const BITS: usize = 64;
const COUNTER_BITS: usize = 16;
const COUNTER: &str = "[48:64]";
const ALWAYS: &str = "ge(_, 0)";
const NEVER: &str = "lt(_, 0)";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Required,
    Optional,
    /// It stands for many keys.
    Repeated,
}

/// A member, in three expressions of Lark.
pub(super) struct Entry {
    pub(super) presence: Presence,
    pub(super) head: String,
    /// What follows the head, up to the next member's.
    pub(super) more: String,
    /// What follows it instead in the last member, to the end of the object.
    pub(super) last: String,
}

/// The ways to write an object after its opening.
pub(super) struct Sequence {
    /// One member or more, and the end.
    pub(super) members: Option<String>,
    pub(super) may_be_empty: bool,
}

/// An object of `least` to `most` members, if there can be one. With `ordered` they come as they are
/// listed, unless they have to be counted.
pub(super) fn sequence(
    rules: &mut Rules,
    entries: Vec<Entry>,
    (least, most): (usize, usize),
    ordered: bool,
) -> Option<Sequence> {
    let count = |presence| entries.iter().filter(|entry| entry.presence == presence).count();
    let required = count(Presence::Required);
    let possible = match count(Presence::Repeated) {
        0 => count(Presence::Optional),
        _ => (1 << COUNTER_BITS) - 1,
    };
    // From here on, the bounds are on the members that are not required.
    let least = least.saturating_sub(required);
    let most = most.checked_sub(required)?.min(possible);
    if least > most {
        return None;
    }
    let bounds = (least > 0 || most < possible).then_some((least, most));
    let is_map = count(Presence::Repeated) == entries.len();
    let members = if required + most == 0 {
        None
    } else if bounds.is_none() && (ordered || is_map) {
        in_order(rules, &entries)
    } else {
        Some(any_order(rules, entries, bounds))
    };
    Some(Sequence { members, may_be_empty: required + least == 0 })
}

fn in_order(rules: &mut Rules, entries: &[Entry]) -> Option<String> {
    let (others, named): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| entry.presence == Presence::Repeated);
    let more = either(others.iter().map(|entry| format!("{} {}", entry.head, entry.more)));
    let last = either(others.iter().map(|entry| format!("{} {}", entry.head, entry.last)));
    let mut rest = more.zip(last).map(|(more, last)| rules.rule(format!("{more}* {last}")));
    let mut may_end = true;
    for Entry { presence, head, more, last } in named.into_iter().rev() {
        let mut ways = Vec::from_iter(rest.iter().map(|rest| format!("{head} {more} {rest}")));
        ways.extend(may_end.then(|| format!("{head} {last}")));
        ways.extend(rest.filter(|_| *presence == Presence::Optional));
        may_end &= *presence == Presence::Optional;
        rest = Some(rules.rule(ways.join(" | ")));
    }
    rest
}

/// Required members get their bits first. Any that get none come first, in order; an optional one
/// that gets none may be repeated.
fn any_order(rules: &mut Rules, mut entries: Vec<Entry>, bounds: Option<(usize, usize)>) -> String {
    let bits = if bounds.is_some() { BITS - COUNTER_BITS } else { BITS };
    entries.sort_by_key(|entry| entry.presence);
    let required = entries.partition_point(|entry| entry.presence == Presence::Required);
    let leading: Vec<_> = entries.drain(..required.saturating_sub(bits)).collect();
    let required = required.min(bits);
    let tracked = entries.partition_point(|entry| entry.presence != Presence::Repeated).min(bits);

    let lacks =
        |from, to| if from < to { format!("not(is_ones([{from}:{to}]))") } else { NEVER.into() };
    let has_room = bounds.map_or(ALWAYS.into(), |(_, most)| format!("lt({COUNTER}, {most})"));
    let has_enough = bounds.map_or(ALWAYS.into(), |(least, _)| format!("ge({COUNTER}, {least})"));
    let lacks_required = lacks(0, required);
    let lacks_optional =
        if tracked < entries.len() { ALWAYS.into() } else { lacks(required, tracked) };
    let may_go_on = format!("or({lacks_required}, and({lacks_optional}, {has_room}))");
    let may_end = format!("and(not({lacks_required}), {has_enough})");

    let pick = rules.reserve();
    let mut tails = HashMap::new();
    let mut ways = Vec::new();
    for (bit, Entry { head, more, last, .. }) in entries.iter().enumerate() {
        let is_counted = bit >= required && bounds.is_some();
        let tail = tails.entry((more, last, is_counted)).or_insert_with(|| {
            let tail = parametric(
                rules,
                &format!("{more} {pick}::_ %if {may_go_on} | {last} %if {may_end}"),
            );
            // Without a condition, llguidance would take this rule for an alias and drop the step.
            let counting = format!("{tail}::incr({COUNTER}) %if {ALWAYS}");
            if is_counted { parametric(rules, &counting) } else { tail }
        });
        let has_room = if is_counted { &has_room } else { ALWAYS };
        ways.push(if bit < tracked {
            format!("{head} {tail}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
        } else {
            format!("{head} {tail}::_ %if {has_room}")
        });
    }
    rules.define(&format!("{pick}::_"), &ways.join(" | "));
    let leading: String = leading.iter().map(|it| format!("{} {} ", it.head, it.more)).collect();
    rules.rule(format!("{leading}{pick}::0"))
}

fn parametric(rules: &mut Rules, body: &str) -> String {
    let name = rules.reserve();
    rules.define(&format!("{name}::_"), body);
    name
}
