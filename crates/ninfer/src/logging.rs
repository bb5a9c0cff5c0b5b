//! Messages for people, on stderr.

use std::fmt;
use std::fs::File;
use std::path::Path;

use anyhow::Context;
use chrono::{Local, SecondsFormat};
use clap::{Args, ValueEnum};
use serde_json::{Value, json};
use tracing::field::{Field, Visit};
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields, layer};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry;
use tracing_subscriber::registry::LookupSpan;

#[derive(Args)]
pub(crate) struct LogOptions {
    /// The least important messages to show
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info")]
    #[arg(help_heading = "Messages")]
    log_level: Level,
    /// Lines of text, or of JSON
    #[arg(long, global = true, value_name = "FORMAT", default_value = "text")]
    #[arg(help_heading = "Messages")]
    log_format: Format,
}

#[derive(Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

/// What a command that runs for days wants of its log.
#[derive(Default)]
pub(crate) struct Journal<'a> {
    pub(crate) timed: bool,
    /// Gets JSON lines, whatever the level and format of stderr.
    pub(crate) file: Option<&'a Path>,
}

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Level {
    Trace,
    Debug,
    Info,
    #[value(alias = "warn")]
    Warning,
    Error,
    Critical,
    Off,
}

impl Level {
    pub(crate) fn filter(self) -> LevelFilter {
        match self {
            Self::Trace => LevelFilter::TRACE,
            Self::Debug => LevelFilter::DEBUG,
            Self::Info => LevelFilter::INFO,
            Self::Warning => LevelFilter::WARN,
            Self::Error => LevelFilter::ERROR,
            // The only critical message is the one that ends the program, which is always shown.
            Self::Critical | Self::Off => LevelFilter::OFF,
        }
    }
}

pub(crate) fn start(options: &LogOptions, journal: Journal<'_>) -> anyhow::Result<()> {
    let open = |path: &Path| {
        let file = File::options().create(true).append(true).open(path);
        file.with_context(|| format!("cannot append to {}", path.display()))
    };
    let file = journal.file.map(open).transpose()?.map(|file| {
        let layer = layer().with_writer(file).log_internal_errors(false);
        layer.event_format(Line::Json).with_filter(LevelFilter::INFO)
    });
    let line = match options.log_format {
        Format::Json => Line::Json,
        Format::Text if journal.timed => Line::Timed,
        Format::Text => Line::Plain,
    };
    let stderr = layer().with_writer(std::io::stderr).log_internal_errors(false).event_format(line);
    registry().with(stderr.with_filter(options.log_level.filter())).with(file).init();
    Ok(())
}

/// An error and its causes, less those that it already quotes.
pub(crate) fn explain(error: &anyhow::Error) -> String {
    error.chain().skip(1).map(ToString::to_string).fold(error.to_string(), |text, cause| {
        if text.contains(&cause) { text } else { format!("{text}: {cause}") }
    })
}

enum Line {
    /// The message alone, after its level unless that is `info`.
    Plain,
    /// The local time, the level and the message.
    Timed,
    Json,
}

impl<S, F> FormatEvent<S, F> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    F: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, F>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let level = *event.metadata().level();
        match self {
            Self::Plain => writer.write_str(match level {
                tracing::Level::ERROR => "error: ",
                tracing::Level::WARN => "warning: ",
                tracing::Level::INFO => "",
                _ => "debug: ",
            })?,
            Self::Timed => write!(writer, "{}  {level}  ", Local::now().format("%F %T%.3f"))?,
            Self::Json => {
                let time = Local::now().to_rfc3339_opts(SecondsFormat::Millis, true);
                let mut members = Members(json!({ "time": time, "level": level.as_str() }));
                event.record(&mut members);
                return writeln!(writer, "{}", members.0);
            }
        }
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// An event's fields, as a JSON object.
struct Members(Value);

impl Visit for Members {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0[field.name()] = format!("{value:?}").into();
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.0[field.name()] = value.into();
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.0[field.name()] = value.into();
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.0[field.name()] = value.into();
    }
}
