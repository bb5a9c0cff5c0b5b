//! The tags of the XML style.

use crate::markup::{
    CALL_CLOSE, CALL_OPEN, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Tag {
    CallOpen,
    CallClose,
    /// `<function=`, without the name that follows.
    FunctionOpen,
    FunctionClose,
    /// `<parameter=` and its key, up to a `>` or the end of the line.
    ParameterOpen,
    ParameterClose,
}

/// Whether some text is a tag, may still become one, or cannot.
pub(super) enum TagMatch {
    Whole(Tag),
    Partial,
    None,
}

/// The tags that are always spelled the same.
const FIXED: [(&str, Tag); 5] = [
    (CALL_OPEN, Tag::CallOpen),
    (CALL_CLOSE, Tag::CallClose),
    (FUNCTION_OPEN, Tag::FunctionOpen),
    (FUNCTION_CLOSE, Tag::FunctionClose),
    (PARAMETER_CLOSE, Tag::ParameterClose),
];

/// What `text` is, given that it was a partial tag before its last character.
pub(super) fn classify(text: &str) -> TagMatch {
    if let Some(&(_, tag)) = FIXED.iter().find(|(spelling, _)| *spelling == text) {
        TagMatch::Whole(tag)
    } else if text.starts_with(PARAMETER_OPEN) {
        if text.ends_with(['>', '\n']) {
            TagMatch::Whole(Tag::ParameterOpen)
        } else {
            TagMatch::Partial
        }
    } else if PARAMETER_OPEN.starts_with(text)
        || FIXED.iter().any(|(spelling, _)| spelling.starts_with(text))
    {
        TagMatch::Partial
    } else {
        TagMatch::None
    }
}

/// A name or key without the spaces and quotes that models sometimes put around it.
pub(in crate::tools) fn bare(name: &str) -> &str {
    name.trim().trim_matches(['"', '\''])
}
