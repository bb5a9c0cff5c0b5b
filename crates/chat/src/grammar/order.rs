//! The orders in which an object's members may come.
//!
//! Plain rules can only give one fixed order. To allow any order, yet each member once,
//! llguidance's parametric rules are used: `rule::_` carries a 64-bit value, `::set_bit(n)` and
//! `::incr(range)` pass it on changed, and `%if` makes an alternative depend on it.

use std::collections::HashMap;

use super::lark::{LarkRules, either};
use crate::schema::variant::CountBounds;

/// A parametric rule carries 64 bits: one for each member that has come, and perhaps a counter.
const BITS: usize = 64;
const COUNTER_BITS: usize = 16;
/// The bits that count the members that are not required.
const COUNTER: &str = "[48:64]";
// Conditions that are always and never true.
const ALWAYS: &str = "ge(_, 0)";
const NEVER: &str = "lt(_, 0)";

/// How often a member may come. Members are sorted in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Presence {
    Required,
    Optional,
    /// Any number of times, since it stands for many keys.
    Repeated,
}

/// A member, in three expressions of Lark.
pub(super) struct MemberSyntax {
    pub(super) presence: Presence,
    /// How it begins: in JSON its key and value, in XML only its key.
    pub(super) head: String,
    /// What follows the head, up to the next member's.
    pub(super) more: String,
    /// What follows it instead in the last member, to the end of the object.
    pub(super) last: String,
}

/// The ways to write an object after its opening.
pub(super) struct ObjectBody {
    /// One member or more, and the end.
    pub(super) members: Option<String>,
    pub(super) may_be_empty: bool,
}

/// The body of an object whose number of members is within `counts`, if there can be one. With
/// `ordered` they come as they are listed, unless they have to be counted.
pub(super) fn object_body(
    rules: &mut LarkRules,
    entries: Vec<MemberSyntax>,
    counts: CountBounds,
    ordered: bool,
) -> Option<ObjectBody> {
    let count = |presence| entries.iter().filter(|entry| entry.presence == presence).count();
    let required = count(Presence::Required);
    let possible = match count(Presence::Repeated) {
        0 => count(Presence::Optional),
        _ => (1 << COUNTER_BITS) - 1,
    };
    // From here on, the bounds are on the members that are not required.
    let min = counts.min.saturating_sub(required);
    let max = counts.max.checked_sub(required)?.min(possible);
    if min > max {
        return None;
    }
    let bounds = (min > 0 || max < possible).then_some(CountBounds { min, max });
    let is_map = count(Presence::Repeated) == entries.len();
    let members = if required + max == 0 {
        None
    } else if bounds.is_none() && (ordered || is_map) {
        in_order(rules, &entries)
    } else {
        Some(any_order(rules, entries, bounds))
    };
    Some(ObjectBody { members, may_be_empty: required + min == 0 })
}

/// The declared members in their order, and then any others.
fn in_order(rules: &mut LarkRules, entries: &[MemberSyntax]) -> Option<String> {
    let (others, named): (Vec<_>, Vec<_>) =
        entries.iter().partition(|entry| entry.presence == Presence::Repeated);
    let more = either(others.iter().map(|entry| format!("{} {}", entry.head, entry.more)));
    let last = either(others.iter().map(|entry| format!("{} {}", entry.head, entry.last)));
    // Working back from the end: `rest` is one or more of the later members, and `may_end` says
    // that none of those is required.
    let mut rest = more.zip(last).map(|(more, last)| rules.rule(format!("{more}* {last}")));
    let mut may_end = true;
    for MemberSyntax { presence, head, more, last } in named.into_iter().rev() {
        let is_optional = *presence == Presence::Optional;
        let mut alternatives = Vec::new();
        if let Some(rest) = &rest {
            alternatives.push(format!("{head} {more} {rest}"));
        }
        if may_end {
            alternatives.push(format!("{head} {last}"));
        }
        if is_optional {
            alternatives.extend(rest);
        }
        may_end &= is_optional;
        rest = Some(rules.rule(alternatives.join(" | ")));
    }
    rest
}

/// The members in any order, with a bit for each that says whether it has come.
///
/// Required members get their bits first. If there are too few bits, the required members without
/// one must come first and in order, and nothing here keeps an optional one from coming twice.
/// `bounds` limits the members that are not required.
fn any_order(
    rules: &mut LarkRules,
    mut entries: Vec<MemberSyntax>,
    bounds: Option<CountBounds>,
) -> String {
    let bits = if bounds.is_some() { BITS - COUNTER_BITS } else { BITS };
    entries.sort_by_key(|entry| entry.presence);
    let required = entries.partition_point(|entry| entry.presence == Presence::Required);
    let leading: Vec<_> = entries.drain(..required.saturating_sub(bits)).collect();
    let required = required.min(bits);
    let tracked = entries.partition_point(|entry| entry.presence != Presence::Repeated).min(bits);

    // The conditions, as llguidance spells them. `lacks` holds while some bit in a range is clear.
    let lacks =
        |from, to| if from < to { format!("not(is_ones([{from}:{to}]))") } else { NEVER.into() };
    let has_room = bounds.map_or(ALWAYS.into(), |bounds| format!("lt({COUNTER}, {})", bounds.max));
    let has_enough =
        bounds.map_or(ALWAYS.into(), |bounds| format!("ge({COUNTER}, {})", bounds.min));
    let lacks_required = lacks(0, required);
    let lacks_optional =
        if tracked < entries.len() { ALWAYS.into() } else { lacks(required, tracked) };
    let may_go_on = format!("or({lacks_required}, and({lacks_optional}, {has_room}))");
    let may_end = format!("and(not({lacks_required}), {has_enough})");

    // `next_member` is any one member that may still come. Its tail either goes back to
    // `next_member` or ends the object, and members that end alike share a tail.
    let next_member = rules.reserve();
    let mut tails = HashMap::new();
    let mut alternatives = Vec::new();
    for (bit, MemberSyntax { head, more, last, .. }) in entries.iter().enumerate() {
        let is_counted = bit >= required && bounds.is_some();
        let tail = tails.entry((more, last, is_counted)).or_insert_with(|| {
            let tail = parametric(
                rules,
                &format!("{more} {next_member}::_ %if {may_go_on} | {last} %if {may_end}"),
            );
            // Without a condition, llguidance would take this rule for an alias and drop the step.
            let counting = format!("{tail}::incr({COUNTER}) %if {ALWAYS}");
            if is_counted { parametric(rules, &counting) } else { tail }
        });
        let has_room = if is_counted { &has_room } else { ALWAYS };
        alternatives.push(if bit < tracked {
            format!("{head} {tail}::set_bit({bit}) %if and(bit_clear({bit}), {has_room})")
        } else {
            format!("{head} {tail}::_ %if {has_room}")
        });
    }
    rules.define(&format!("{next_member}::_"), &alternatives.join(" | "));
    let leading: String =
        leading.iter().map(|entry| format!("{} {} ", entry.head, entry.more)).collect();
    rules.rule(format!("{leading}{next_member}::0"))
}

/// Adds a rule that takes the 64-bit value.
fn parametric(rules: &mut LarkRules, body: &str) -> String {
    let name = rules.reserve();
    rules.define(&format!("{name}::_"), body);
    name
}
