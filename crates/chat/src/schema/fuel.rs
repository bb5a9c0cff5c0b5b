//! A bound on the work that a schema can cause, since unions and references multiply.
//!
//! Fuel is a number of steps, passed as `&mut usize` to each function that walks a schema.

/// The fuel for one question about a schema, such as whether a value fits it.
pub(crate) const QUESTION_FUEL: usize = 1 << 16;

/// Takes `steps` out of `fuel`. If it has too few, empties it and returns `None`.
pub(crate) fn spend(fuel: &mut usize, steps: usize) -> Option<()> {
    let has_enough = *fuel >= steps;
    *fuel = fuel.saturating_sub(steps);
    has_enough.then_some(())
}
