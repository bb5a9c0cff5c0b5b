//! How a family declares a weight, and what a file must do to supply it.

mod location;
mod source;
mod spec;

pub(crate) use self::location::{Arrangement, Location};
pub(crate) use self::source::{Convention, Weight, WeightSource};
pub(crate) use self::spec::{
    Bias, Fold, GgufOrder, Scope, Submodel, TiledHeads, WeightRole, WeightSpec,
};
