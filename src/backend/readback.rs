//! What a GPU sends back of a step's logits, and the host's side of that. Each output costs only what it wants: a
//! whole row of logits, the runs that hold its shortlist, or a summary.

use super::results::Summary;
use super::shortlist::{self, RUN_WORDS};
use crate::program::Step;

pub const SUMMARY_WORDS: usize = size_of::<Summary>() / 4;

/// All that a step's launches and its usual copies depend on.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Readback {
    pub outputs: usize,
    /// Whether every output is sent whole.
    pub all_logits: bool,
    /// How many runs of each output's logits are picked; perhaps none.
    pub runs: usize,
    pub summaries: bool,
    /// Whether the summaries are those of drawn tokens.
    pub draws: bool,
}

/// Where on the device a result lies.
#[derive(Debug, Clone, Copy)]
pub enum Source {
    Logits,
    Picked,
    Summaries,
}

/// Words that go from a source to the host's buffer.
#[derive(Debug, Clone, Copy)]
pub struct Download {
    pub source: Source,
    pub from: usize,
    pub to: usize,
    pub words: usize,
}

/// The most words that a step sends back.
pub fn capacity(max_outputs: usize, width: usize) -> usize {
    max_outputs * (width + shortlist::most_runs(width) * RUN_WORDS + SUMMARY_WORDS)
}

fn runs_of(step: &Step, output: usize, width: usize) -> Option<usize> {
    shortlist::runs(step.want(output).shortlist()?, width)
}

impl Readback {
    pub fn of(step: &Step, width: usize) -> Self {
        let outputs = step.outputs.len();
        let runs = (0..outputs).filter_map(|output| runs_of(step, output, width)).max();
        Self {
            outputs,
            all_logits: runs.is_none(),
            runs: runs.unwrap_or(0),
            summaries: step.wants_summaries(),
            draws: !step.samplings.is_empty(),
        }
    }

    /// The outputs that are sent whole though others are not.
    pub fn whole_rows(&self, step: &Step, width: usize) -> Vec<usize> {
        (0..self.outputs).filter(|&output| !self.all_logits && runs_of(step, output, width).is_none()).collect()
    }

    fn logit_words(&self, width: usize) -> usize {
        self.outputs * if self.all_logits { width } else { self.runs * RUN_WORDS }
    }

    fn usual_words(&self, width: usize) -> usize {
        self.logit_words(width) + if self.summaries { self.outputs * SUMMARY_WORDS } else { 0 }
    }

    pub fn words(&self, whole_rows: &[usize], width: usize) -> usize {
        self.usual_words(width) + whole_rows.len() * width
    }

    /// The copies that every step like this one makes.
    pub fn downloads(&self, width: usize) -> impl Iterator<Item = Download> + use<> {
        let source = if self.all_logits { Source::Logits } else { Source::Picked };
        let words = self.logit_words(width);
        let logits = Download { source, from: 0, to: 0, words };
        let summaries =
            Download { source: Source::Summaries, from: 0, to: words, words: self.usual_words(width) - words };
        [logits, summaries].into_iter().filter(|download| download.words > 0)
    }

    pub fn row_downloads<'a>(&self, whole_rows: &'a [usize], width: usize) -> impl Iterator<Item = Download> + use<'a> {
        let first = self.usual_words(width);
        let download = move |(index, output): (usize, &usize)| Download {
            source: Source::Logits,
            from: output * width,
            to: first + index * width,
            words: width,
        };
        whole_rows.iter().enumerate().map(download)
    }

    /// Readies the buffer for [`Self::spread`]. It can be done while the device works.
    pub fn clear(&self, logits: &mut Vec<f32>, width: usize) {
        logits.clear();
        logits.resize(self.outputs * width, f32::NEG_INFINITY);
    }

    /// Puts the picked runs and the whole rows in their places.
    pub fn spread(&self, words: &[u32], whole_rows: &[usize], logits: &mut [f32], width: usize) {
        if self.runs > 0 {
            shortlist::spread(&words[..self.logit_words(width)], self.runs, logits, width);
        }
        for Download { from, to, .. } in self.row_downloads(whole_rows, width) {
            logits[from..][..width].copy_from_slice(bytemuck::cast_slice(&words[to..][..width]));
        }
    }

    pub fn summaries_in(&self, words: &[u32], width: usize) -> Vec<Summary> {
        bytemuck::cast_slice(&words[self.logit_words(width)..self.usual_words(width)]).to_vec()
    }
}
