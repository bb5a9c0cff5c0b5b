//! The runtime against a mock driver, so that no card is needed.

mod families;
mod mock;
mod running;
mod starting;
