//! Why one reply cannot be made.

/// A fault that ends one reply, and leaves the others alone.
#[derive(Debug, thiserror::Error)]
pub enum ReplyError {
    /// A stop string, a stop token or the thinking budget is out of range.
    #[error(transparent)]
    Options(ninfer_chat::Error),
    /// See [`ReplyRules::needs_room_to_answer`](crate::ReplyRules::needs_room_to_answer).
    #[error(
        "an output limit of {limit} leaves no room for an answer after a thinking budget of \
         {budget} and the {closing} tokens that end it; raise --max-new to at least {}",
        budget.saturating_add(closing + 1)
    )]
    NoRoomToAnswer {
        /// The most tokens in the reply.
        limit: usize,
        /// The most tokens of reasoning.
        budget: usize,
        /// The tokens that are forced once the budget is spent.
        closing: usize,
    },
    /// The grammar has passed one of its limits.
    #[error(transparent)]
    Grammar(ninfer_chat::Error),
    /// The request's deadline passed before there was room for it.
    #[error("the request waited too long for its turn")]
    QueueTimeout,
    /// The engine has refused the sequence, or failed it.
    #[error(transparent)]
    Engine(#[from] ninfer_engine::Error),
}
