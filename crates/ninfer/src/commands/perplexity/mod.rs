//! `ninfer perplexity`: scores texts in overlapping windows.

mod corpus;
mod scores;

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use clap::{ArgGroup, Args};
use ninfer_chat::Tokenizer;
use ninfer_engine::{
    Context, Demand, Engine, ScoringWindow, SequenceEvent, SequenceRequest, Task, windows,
};
use ninfer_generation::LoadOptions;
use serde_json::{Value, json};

use crate::backends::BackendOptions;
use crate::load;
use crate::meter::Meter;
use crate::options::parse::within;
use crate::options::{CacheOptions, MOST_TOKENS, ModelOptions};
use crate::outputs::Outputs;
use crate::terminal;
use corpus::{Corpus, Stream};
use scores::{Score, StreamScore, WindowScore};

const DEFAULT_STRIDE: usize = 2048;

#[derive(Args)]
#[command(group = ArgGroup::new("input").required(true))]
pub(crate) struct Perplexity {
    #[command(flatten)]
    model: ModelOptions,
    /// A UTF-8 text
    #[arg(long, value_name = "FILE", group = "input")]
    text: Option<PathBuf>,
    /// A JSON manifest of texts
    #[arg(long, value_name = "MANIFEST", group = "input")]
    corpus: Option<PathBuf>,
    /// Score the manifest's quick list in place of its full one
    #[arg(long, conflicts_with = "text")]
    quick: bool,
    /// Tokens in a window
    #[arg(long, value_name = "N", default_value_t = 4096, value_parser = within(2..=MOST_TOKENS))]
    context: usize,
    /// Tokens between the ends of windows [default: 2048, or half of a context no longer than that]
    #[arg(long, value_name = "N", value_parser = within(1..=MOST_TOKENS))]
    stride: Option<usize>,
    /// An empty or new folder for report.json [default: a dated one in profiles/perplexity]
    #[arg(long, value_name = "DIR")]
    output: Option<PathBuf>,
    #[command(flatten)]
    cache: CacheOptions,
    #[command(flatten)]
    backend: BackendOptions,
}

impl Perplexity {
    pub(crate) fn run(self) -> Result<()> {
        let (context, stride) = (self.context, self.stride());
        ensure!(stride < context, "--stride {stride} must be less than --context {context}");
        let folder = self.folder()?;
        let corpus = match &self.corpus {
            Some(manifest) => Corpus::of_manifest(manifest, self.quick)?,
            None => Corpus::of_text(&self.text.clone().unwrap_or_default())?,
        };
        let backend = self.backend.open()?;
        let model = self.model.open()?;
        let (tokenizer, _) = self.model.tokenizer(&model)?;
        let texts = corpus.streams.iter().map(|stream| tokenize(&tokenizer, stream));
        let texts: Vec<_> = texts.collect::<Result<_>>()?;

        let longest = texts.iter().map(Vec::len).max().unwrap_or(context);
        let config = self.cache.engine_config(Context::Exactly(context.min(longest)));
        let options = LoadOptions::text(Demand { scoring: true, ..config }, self.model.quantize);
        let mut loaded = load::model(&*backend, &model, &options)?;
        // A trial, which leaves nothing: a folder that cannot be written shows before hours of scoring.
        let path = folder.join("report.json");
        Outputs::begin()?.write(&path, b"")?;

        let started = Instant::now();
        let streams = self.score(&mut loaded.engine, &corpus, &texts)?;
        let seconds = started.elapsed().as_secs_f64();
        let (domains, overall) = scores::totals(&streams);
        let rate = overall.tokens as f64 / seconds;
        let report = json!({
            "schema_version": 1,
            "metric": { "name": "perplexity", "log_base": "natural" },
            "artifact": {
                "path": self.model.model.to_string_lossy(),
                "name": model.name(),
                "architecture": model.architecture(),
                "quantize": self.model.quantize.map(|format| format.name()),
                "weight_bytes": loaded.program.weight_bytes(),
            },
            "corpus": {
                "id": corpus.id,
                "mode": corpus.mode,
                "source": corpus.source.to_string_lossy(),
                "stream_count": streams.len(),
            },
            "execution": {
                "context_tokens": context,
                "stride_tokens": stride,
                "kv_dtype": self.cache.kv_dtype.name(),
                "device": self.backend.device(),
                "backend": backend.description(),
            },
            "timing": {
                "load_seconds": loaded.load_time.as_secs_f64(),
                "score_seconds": seconds,
                "scored_tokens_per_second": rate,
            },
            "streams": streams,
            "domains": domains,
            "overall": overall,
        });

        // Each is tried whatever becomes of the other, since scoring may have taken hours.
        let saved = save(&path, &report);
        let shown = writeln!(
            terminal::stdout(),
            "{}rate: {rate:.1} tok/s",
            scores::table(&domains, overall)
        );
        saved?;
        Ok(shown.and_then(|()| writeln!(terminal::stdout(), "report: {}", path.display()))?)
    }

    fn stride(&self) -> usize {
        let default = if self.context > DEFAULT_STRIDE { DEFAULT_STRIDE } else { self.context / 2 };
        self.stride.unwrap_or(default)
    }

    fn folder(&self) -> Result<PathBuf> {
        let date = chrono::Utc::now().format("%Y%m%dT%H%M%S%.3fZ").to_string();
        let folder = self.output.clone().unwrap_or(Path::new("profiles/perplexity").join(date));
        let empty = match fs::read_dir(&folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => true,
            entries => {
                let entries = entries.with_context(|| format!("cannot use {}", folder.display()));
                entries?.next().is_none()
            }
        };
        ensure!(empty, "{} is not empty; give --output a new folder", folder.display());
        Ok(folder)
    }

    fn score<'a>(
        &self,
        engine: &mut Engine,
        corpus: &'a Corpus,
        texts: &[Vec<u32>],
    ) -> Result<Vec<StreamScore<'a>>> {
        let targets = texts.iter().map(|tokens| tokens.len() as u64 - 1).sum();
        tracing::info!("scoring {targets} tokens");
        let meter = Meter::count("scoring".into(), targets);
        let streams = corpus.streams.iter().zip(texts).map(|(stream, tokens)| {
            let windows = windows(tokens.len(), self.context, self.stride()).enumerate();
            let windows =
                windows.map(|(index, it)| score_window(engine, tokens, index, it, &meter));
            let windows: Vec<_> = windows.collect::<Result<_>>()?;
            let mut score = Score::default();
            windows.iter().for_each(|window| score.add(window.score));
            let Stream { id, domain, path, .. } = stream;
            let path = path.to_string_lossy().into();
            Ok(StreamScore { id, domain, path, input_tokens: tokens.len(), score, windows })
        });
        streams.collect()
    }
}

fn save(path: &Path, report: &Value) -> Result<()> {
    let mut outputs = Outputs::begin()?;
    outputs.write(path, format!("{report:#}\n").as_bytes())?;
    outputs.commit()
}

fn tokenize(tokenizer: &Tokenizer, stream: &Stream) -> Result<Vec<u32>> {
    let tokens = tokenizer.encode(&stream.text)?;
    ensure!(tokens.len() >= 2, "{} is too short: a score needs two tokens", stream.path.display());
    Ok(tokens)
}

fn score_window(
    engine: &mut Engine,
    tokens: &[u32],
    index: usize,
    ScoringWindow { input, targets }: ScoringWindow,
    meter: &Meter,
) -> Result<WindowScore> {
    let started = Instant::now();
    let first_target = targets.start - input.start;
    let id = engine
        .add(SequenceRequest::new(tokens[input.clone()].to_vec(), Task::Score(first_target)))?;
    let mut score = Score::default();
    while engine.is_busy() {
        for event in engine.step()? {
            if let SequenceEvent::Scored(_, logprob) = event {
                score.add(Score { tokens: 1, nll: -f64::from(logprob) });
                meter.add(1);
            }
        }
    }
    engine.finish(id);
    Ok(WindowScore {
        index,
        input_begin: input.start,
        input_end: input.end,
        target_begin: targets.start,
        target_end: targets.end,
        first_target,
        seconds: started.elapsed().as_secs_f64(),
        score,
    })
}
