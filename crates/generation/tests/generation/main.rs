//! The generation loop and loading, on the tiny synthetic models and a back end that keeps a journal.

mod loading;
mod offloading;
mod recording;
mod replies;
