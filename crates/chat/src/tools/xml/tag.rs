//! The tags of the XML style.

use crate::tools::{
    CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tag {
    CallOpen,
    CallClose,
    /// Up to the name.
    FunctionOpen,
    FunctionClose,
    /// With its key, up to a `>` or the end of the line.
    ParameterOpen,
    ParameterClose,
}

pub(super) enum Match {
    Whole(Tag),
    Partial,
    None,
}

const FIXED: [(&str, Tag); 5] = [
    (CALL_OPEN, Tag::CallOpen),
    (CALL_CLOSE, Tag::CallClose),
    (FUNCTION_OPEN, Tag::FunctionOpen),
    (FUNCTION_CLOSE, Tag::FunctionClose),
    (PARAMETER_CLOSE, Tag::ParameterClose),
];

/// What `text` is, given that without its last letter it was part of a tag.
pub(super) fn classify(text: &str) -> Match {
    if let Some(&(_, tag)) = FIXED.iter().find(|(spelling, _)| *spelling == text) {
        Match::Whole(tag)
    } else if text.starts_with(PARAMETER_OPEN) {
        if text.ends_with(['>', '\n']) { Match::Whole(Tag::ParameterOpen) } else { Match::Partial }
    } else if PARAMETER_OPEN.starts_with(text) || FIXED.iter().any(|(it, _)| it.starts_with(text)) {
        Match::Partial
    } else {
        Match::None
    }
}

/// A name or key without the spaces and quotes that models sometimes put around it.
pub(in crate::tools) fn bare(name: &str) -> &str {
    name.trim().trim_matches(['"', '\''])
}
