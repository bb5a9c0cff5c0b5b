//! Where a server listens, and whom it answers.

use std::net::TcpListener;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use ninfer_server::{AllowedHost, AllowedOrigin, ServerSettings};
use tracing::warn;

use crate::files;

const KEY_FILE_MIB: u64 = 1;

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub(crate) struct NetworkOptions {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any that is free
    #[arg(long, value_name = "N", default_value_t = 8080)]
    port: u16,
    /// The key that clients must present; other users can see it in a flag
    #[arg(long, value_name = "KEY", env = "NINFER_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// A file of keys, one a line, each with its own cache; it takes precedence
    #[arg(long, value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Let web pages from any origin call the API
    #[arg(long)]
    cors: bool,
    /// Let pages from these origins call it, besides local ones; may be repeated
    #[arg(long, value_name = "ORIGIN,...", value_delimiter = ',')]
    cors_origins: Vec<AllowedOrigin>,
    /// Answer to these public host names, as behind a proxy; may be repeated
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    allowed_hosts: Vec<AllowedHost>,
    /// The name that clients ask for [default: the model's own]
    #[arg(long, value_name = "ID")]
    pub(crate) model_id: Option<String>,
}

impl NetworkOptions {
    /// Opens the port, and puts who may use it into `settings`.
    pub(crate) fn listen(&self, settings: &mut ServerSettings) -> Result<TcpListener> {
        settings.api_keys = self.keys()?;
        let Self { host, port, .. } = self;
        let listener = TcpListener::bind((host.as_str(), *port)).with_context(|| {
            format!("cannot listen on {host:?}, port {port}; see --host and --port")
        })?;
        let address = listener.local_addr()?;
        let is_local = address.ip().to_canonical().is_loopback();
        if settings.api_keys.is_empty() && !is_local {
            warn!("anyone who can reach {address} may use this server; see --api-key-file");
        }

        settings.cors_origins = self.cors_origins.clone();
        settings.cors_origins.extend(self.cors.then(AllowedOrigin::any));
        // On any other address the server cannot know its own names, unless it is told them.
        let checks_host = is_local || !self.allowed_hosts.is_empty();
        let hosts = self.allowed_hosts.iter().cloned().chain(host.parse().ok());
        settings.allowed_hosts = checks_host.then(|| hosts.collect());
        Ok(listener)
    }

    fn keys(&self) -> Result<Vec<String>> {
        let Some(path) = &self.api_key_file else {
            return self.api_key.iter().map(|key| checked(key.trim())).collect();
        };
        let mut keys = Vec::new();
        for (number, line) in (1..).zip(files::read_text(path, KEY_FILE_MIB)?.lines()) {
            let line = line.trim();
            if !line.is_empty() && !line.starts_with('#') {
                keys.push(checked(line).with_context(|| format!("{}:{number}", path.display()))?);
            }
        }
        ensure!(!keys.is_empty(), "{} holds no API key; # starts a comment", path.display());
        Ok(keys)
    }
}

fn checked(key: &str) -> Result<String> {
    ensure!(
        !key.is_empty() && key.bytes().all(|byte| matches!(byte, b' '..=b'~')),
        "an API key must be one line of printable ASCII, and not empty"
    );
    Ok(key.into())
}
