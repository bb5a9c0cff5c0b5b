//! The state that is shared while one schema is written as a grammar.

use std::collections::HashMap;

use serde_json::Value;

use super::lark::Rules;
use crate::Error;
use crate::tools::schema::{Kind, Schema, Shape, spend};

/// The steps that writing one grammar may take.
const FUEL: usize = 1 << 20;

/// What becomes of a keyword that cannot be enforced.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Rigour {
    /// It is refused.
    Strict,
    /// It is passed over, unless it is malformed.
    WellFormed,
    /// It is passed over.
    Lenient,
    /// It is passed over, and so are all limits on strings and numbers.
    Outline,
}

/// The rule for an array or object, which may contain itself.
pub(super) enum Container {
    Open {
        name: String,
        is_recursive: bool,
    },
    /// `None` if no value has the shape.
    Written(Option<String>),
}

/// Its methods give an expression of Lark, or `None` where no value follows the schema.
pub(super) struct Writer<'a> {
    pub(super) root: &'a Value,
    pub(super) rigour: Rigour,
    pub(super) rules: Rules,
    /// Objects have their members in the order of the schema.
    pub(super) ordered: bool,
    pub(super) containers: HashMap<(Vec<*const Value>, Kind), Container>,
    /// What llguidance has said of the schemas of strings and numbers.
    pub(super) trials: HashMap<String, Result<(), String>>,
    fuel: usize,
}

impl<'a> Writer<'a> {
    pub(super) fn new(root: &'a Value, rigour: Rigour) -> Self {
        Self {
            root,
            rigour,
            rules: Rules::default(),
            ordered: false,
            containers: HashMap::new(),
            trials: HashMap::new(),
            fuel: FUEL,
        }
    }

    /// The shapes of a schema, with their keywords checked.
    pub(super) fn shapes(&mut self, schema: &Schema<'a>) -> Result<Vec<Shape<'a>>, Error> {
        self.rules.check_size()?;
        let shapes = self.with_fuel(|fuel| schema.shapes(fuel))?.unwrap_or_default();
        for shape in &shapes {
            self.spend(shape.parts.len() + shape.lists().map(<[_]>::len).sum::<usize>() / 8)?;
            self.check_keywords(shape)?;
        }
        Ok(shapes)
    }

    pub(super) fn spend(&mut self, steps: usize) -> Result<(), Error> {
        self.with_fuel(|fuel| spend(fuel, steps)).map(drop)
    }

    /// An answer that used up the fuel is a guess, so it is refused.
    pub(super) fn with_fuel<T>(&mut self, ask: impl FnOnce(&mut usize) -> T) -> Result<T, Error> {
        let answer = ask(&mut self.fuel);
        if self.fuel == 0 {
            return Err(Error::GrammarTooLarge(
                "unions and references that multiply too much".into(),
            ));
        }
        Ok(answer)
    }
}

pub(super) fn unsatisfiable() -> Error {
    Error::Grammar("no value follows the schema at #".into())
}
