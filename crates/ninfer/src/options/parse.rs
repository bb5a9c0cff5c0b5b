//! Parsers of flags' values.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};

/// A number in `range`. NaN is in none.
pub(crate) fn within<T>(range: RangeInclusive<T>) -> impl TypedValueParser<Value = T>
where
    T: FromStr + PartialOrd + Display + Clone + Send + Sync + 'static,
{
    move |text: &str| {
        let number = text.parse().ok().filter(|number| range.contains(number));
        number.ok_or_else(|| format!("give a number from {} to {}", range.start(), range.end()))
    }
}

/// A count, in which -1 is another spelling of zero.
pub(crate) fn count_or_off(text: &str) -> Result<usize, &'static str> {
    match text {
        "-1" => Ok(0),
        _ => text.parse().map_err(|_| "give a whole number, or 0 or -1 for off"),
    }
}

/// One of `choices`, by its name.
pub(crate) fn named<T, const N: usize>(
    choices: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T>
where
    T: Copy + Send + Sync + 'static,
{
    PossibleValuesParser::new(choices.map(name)).map(move |text| {
        let choice = choices.into_iter().find(|&choice| name(choice).eq_ignore_ascii_case(&text));
        choice.expect("only listed names are parsed")
    })
}
