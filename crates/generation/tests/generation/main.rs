//! The generation loop and loading, on the tiny synthetic models and a back end that keeps a journal.

mod drafting;
mod loading;
mod offloading;
mod pacing;
mod recording;
mod replies;
mod simulated;
mod speculation;
