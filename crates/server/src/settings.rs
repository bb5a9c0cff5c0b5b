//! What a server is made from.

use std::time::Duration;

use ninfer_chat::{Template, Tokenizer};
use ninfer_engine::Sampling;
use ninfer_vision::Vision;

/// All of a model but its weights.
#[derive(Debug)]
pub struct Model {
    /// The name that clients ask for.
    pub id: String,
    /// Its tokenizer.
    pub tokenizer: Tokenizer,
    /// Without one, only Completions are served.
    pub template: Option<Template>,
    /// What reads its images and video, or refuses them.
    pub vision: Vision,
    /// How to draw a reply that begins with reasoning, where the request does not say.
    pub thinking: Sampling,
    /// The same, for one that does not.
    pub direct: Sampling,
}

/// A server's limits and defaults.
#[derive(Clone)]
#[non_exhaustive]
pub struct Settings {
    /// What clients must present, if anything.
    pub api_key: Option<String>,
    /// Whether pages from any origin may call the API.
    pub cors: bool,
    /// Requests that may wait beside those that run.
    pub max_pending: usize,
    /// How long a request may wait.
    pub pending_timeout: Duration,
    /// The largest body.
    pub max_request_bytes: usize,
    /// How long a request may take to be made ready, with its downloads and decoding.
    pub preparing_timeout: Duration,
    /// The memory for the pictures of all running and waiting requests.
    pub media_live_bytes: usize,
    /// Requests whose media is decoded at once.
    pub media_threads: usize,
    /// The output limit of a request that sets none.
    pub default_max_tokens: usize,
    /// The reasoning limit of a request that sets none.
    pub default_thinking_budget: Option<usize>,
    /// Turns reasoning off for requests that do not ask for it.
    pub no_thinking: bool,
    /// Asks the template to keep earlier turns' reasoning, unless the request says otherwise.
    pub preserve_thinking: bool,
    /// Overrides every request's temperature with zero.
    pub greedy: bool,
    /// The seed of a request that sets none. Otherwise each has a random one.
    pub seed: Option<u64>,
    /// The most stored Responses.
    pub store_records: usize,
    /// The most bytes of them.
    pub store_bytes: usize,
    /// How long a stream may be silent.
    pub keep_alive: Duration,
    /// How long a client may be silent while it sends a request or between requests, or leave a
    /// response unread.
    pub client_timeout: Duration,
    /// How long requests may go on once the server is told to stop.
    pub drain_timeout: Duration,
    /// How often to log the throughput, if at all.
    pub stats_interval: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            api_key: None,
            cors: false,
            max_pending: 256,
            pending_timeout: Duration::from_secs(300),
            max_request_bytes: 32 << 20,
            preparing_timeout: Duration::from_secs(300),
            media_live_bytes: 2 << 30,
            media_threads: 4,
            default_max_tokens: 8192,
            default_thinking_budget: None,
            no_thinking: false,
            preserve_thinking: false,
            greedy: false,
            seed: None,
            store_records: 1024,
            store_bytes: 256 << 20,
            keep_alive: Duration::from_secs(5),
            client_timeout: Duration::from_secs(120),
            drain_timeout: Duration::from_secs(25),
            stats_interval: Some(Duration::from_secs(5)),
        }
    }
}
