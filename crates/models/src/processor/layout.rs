//! A prompt whose placeholders have been expanded.

use std::ops::Range;

use ninfer_chat::Tokenizer;
use ninfer_picture::Size;
use ninfer_program::{PlacedPicture, Prompt};

use super::MediaError;
use super::plan::{Plan, Prepared, Segment};

/// A prompt's final tokens, with the places where its pictures go.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    tokens: Vec<u32>,
    coordinates: Vec<[u32; 3]>,
    /// The coordinate of the next text token.
    counter: u32,
    /// For each item, the positions of each of its sheets.
    runs: Vec<Vec<Range<usize>>>,
    /// For each item, where the text after it begins: in the template's tokens, and in these.
    resumes: Vec<(usize, usize)>,
}

impl Layout {
    /// With `three_axes`, a sheet's tokens are placed by their rows and columns.
    pub(super) fn new(
        tokenizer: &Tokenizer,
        template: &[u32],
        plans: &[Plan],
        three_axes: bool,
    ) -> Result<Self, MediaError> {
        let speller = Speller::new(tokenizer)?;
        let marks = plans.iter().map(|plan| speller.token(plan.placeholder));
        let marks = marks.collect::<Result<Vec<_>, _>>()?;
        let mut kinds = marks.clone();
        kinds.sort_unstable();
        kinds.dedup();
        let places: Vec<_> =
            (0..template.len()).filter(|&at| kinds.contains(&template[at])).collect();
        if !places.iter().map(|&at| &template[at]).eq(&marks) {
            return Err(MediaError::Placeholders(plans[0].placeholder));
        }

        let (mut layout, mut copied) = (Self::default(), 0);
        for (plan, at) in plans.iter().zip(places) {
            let mut replaced = at..at + 1;
            if let Some([open, close]) = plan.wrapper
                && template[copied..at].last() == Some(&speller.token(open)?)
                && template.get(at + 1) == Some(&speller.token(close)?)
            {
                replaced = at - 1..at + 2;
            }
            layout.add_text(&template[copied..replaced.start]);
            let mut runs = Vec::new();
            for segment in &plan.segments {
                match segment {
                    Segment::Text(text) => layout.add_text(&speller.tokens(text)?),
                    Segment::ImageTile(window) => {
                        runs.push(
                            layout.add_sheet(template[at], plan.cutter.token_grid(window.size)),
                        );
                    }
                }
            }
            copied = replaced.end;
            layout.runs.push(runs);
            layout.resumes.push((copied, layout.tokens.len()));
        }
        layout.add_text(&template[copied..]);
        if !three_axes || plans.is_empty() {
            layout.coordinates.clear();
        }
        Ok(layout)
    }

    /// A prompt without pictures.
    pub fn of_text(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }

    /// The tokens that the model is given.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Where the template's token `index` now stands.
    pub fn moved(&self, index: usize) -> usize {
        let before = self.resumes.partition_point(|&(from, _)| from <= index);
        self.resumes[..before].last().map_or(index, |(from, to)| to + (index - from))
    }

    /// The model's input.
    ///
    /// # Panics
    /// Unless there is a picture for each plan.
    pub fn prompt(self, pictures: Vec<Prepared>) -> Prompt {
        assert_eq!(pictures.len(), self.runs.len(), "pictures for a layout");
        let place = |(Prepared { digest, picture }, runs)| PlacedPicture {
            digest,
            picture,
            placeholders: runs,
        };
        let placed = pictures.into_iter().zip(self.runs).map(place).collect();
        Prompt { tokens: self.tokens, coordinates: self.coordinates, pictures: placed }
    }

    fn add_text(&mut self, tokens: &[u32]) {
        self.tokens.extend(tokens);
        self.coordinates.extend((self.counter..).take(tokens.len()).map(|at| [at; 3]));
        self.counter += tokens.len() as u32;
    }

    fn add_sheet(&mut self, placeholder: u32, grid: Size) -> Range<usize> {
        let (start, first) = (self.tokens.len(), self.counter);
        self.tokens.resize(start + grid.pixels() as usize, placeholder);
        for row in 0..grid.height {
            self.coordinates
                .extend((0..grid.width).map(|column| [first, first + row, first + column]));
        }
        self.counter += grid.width.max(grid.height);
        start..self.tokens.len()
    }
}

/// Tokenises the processor's own text, without what the tokenizer puts around a document.
struct Speller<'a> {
    tokenizer: &'a Tokenizer,
    /// The tokens of an empty document.
    frame: Vec<u32>,
}

impl<'a> Speller<'a> {
    fn new(tokenizer: &'a Tokenizer) -> Result<Self, MediaError> {
        Ok(Self { tokenizer, frame: tokenizer.encode("")? })
    }

    fn tokens(&self, text: &str) -> Result<Vec<u32>, MediaError> {
        let tokens = self.tokenizer.encode(text)?;
        let before = self.frame.iter().zip(&tokens).take_while(|(a, b)| a == b).count();
        let own = tokens.len().saturating_sub(self.frame.len());
        Ok(tokens[before..][..own].to_vec())
    }

    fn token(&self, spelling: &'static str) -> Result<u32, MediaError> {
        match self.tokens(spelling)?[..] {
            [token] => Ok(token),
            _ => Err(MediaError::Placeholders(spelling)),
        }
    }
}
