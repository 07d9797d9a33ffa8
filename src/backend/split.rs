//! One program over several devices: runs its stages in turn, and makes their pools look like one.

use std::ops::Range;

use super::results::Synchronous;
use super::{Backend, Limits, Results, Ticket};
use crate::error::{Context, Result};
use crate::program::{CacheSpec, CacheType, IMPORTS, PageId, Program, Span, Stage, Step};

pub struct Split {
    parts: Vec<LoadedStage>,
    tickets: Synchronous,
    logits: Vec<f32>,
    /// The size of a whole page of each group.
    page_bytes: Vec<usize>,
    /// Buffers for results, kept from step to step.
    spare: Vec<Vec<f32>>,
}

struct LoadedStage {
    stage: Stage,
    backend: Box<dyn Backend>,
    /// For each of its groups, where the runs of its page lie in a whole page.
    runs: Vec<Vec<Range<usize>>>,
    /// The last stage that reads `result`.
    last_reader: usize,
    result: Vec<f32>,
}

/// What a stage must be loaded with.
pub fn stage_limits(stages: &[Stage], index: usize, limits: &Limits) -> Limits {
    let pages = stages[index].groups.iter().map(|&group| limits.pages[group]).collect();
    let max_outputs = if index + 1 == stages.len() { limits.max_outputs } else { limits.max_rows };
    Limits { pages, max_outputs, ..limits.clone() }
}

fn page_runs(whole: &CacheSpec, stage: &Stage, group: usize, types: CacheType) -> Vec<Range<usize>> {
    if whole.recurrent_group() == Some(group) {
        let bytes = |floats: Range<usize>| floats.start * size_of::<f32>()..floats.end * size_of::<f32>();
        return stage.states.iter().map(|&state| bytes(whole.state_floats(state))).collect();
    }
    let layers = stage.layers.iter().filter(|&&layer| whole.layers[layer].group == group);
    layers.flat_map(|&layer| whole.stored(layer, types)).map(|(bytes, _)| bytes).collect()
}

impl Split {
    /// `backends` are the loaded `stages` of `program`.
    pub fn new(program: &Program, types: CacheType, stages: Vec<Stage>, backends: Vec<Box<dyn Backend>>) -> Self {
        let mut parts: Vec<LoadedStage> = Vec::new();
        for (index, (stage, backend)) in stages.into_iter().zip(backends).enumerate() {
            for from in stage.imports.iter().map(|import| import.stage) {
                parts[from].last_reader = index;
            }
            let runs = stage.groups.iter().map(|&group| page_runs(&program.cache, &stage, group, types)).collect();
            parts.push(LoadedStage { stage, backend, runs, last_reader: index, result: Vec::new() });
        }
        let page_bytes = (0..program.cache.groups.len()).map(|group| program.cache.page_bytes(group, types)).collect();
        Self { parts, tickets: Synchronous::default(), logits: Vec::new(), page_bytes, spare: Vec::new() }
    }

    /// Fills in what differs from stage to stage.
    fn prepare(&self, index: usize, step: &Step, own: &mut Step) {
        let stage = &self.parts[index].stage;
        let mut imported = Vec::new();
        for row in 0..step.tokens.len() {
            for import in &stage.imports {
                let from = &self.parts[import.stage];
                let width = from.stage.program.output_width();
                imported.extend_from_slice(&from.result[row * width..][import.columns.clone()]);
            }
        }
        own.inputs = step.inputs.iter().filter(|input| stage.program.input(input.name).is_ok()).cloned().collect();
        if !stage.imports.is_empty() {
            own.set_input(IMPORTS, imported);
        }
        let is_own = |name| stage.program.hidden_output(name).is_ok();
        own.hidden = step.hidden.iter().filter(|hidden| is_own(hidden.name)).cloned().collect();
        let span = |span: &Span| Span {
            rows: span.rows.clone(),
            tables: stage.groups.iter().map(|&group| span.tables[group].clone()).collect(),
            state: span.state.filter(|_| !stage.states.is_empty()),
            ..*span
        };
        own.spans = step.spans.iter().map(span).collect();
    }

    /// The backends that hold some of a group, each with its own index for it and the runs that it holds.
    fn holders(&mut self, group: usize) -> impl Iterator<Item = (&mut Box<dyn Backend>, usize, &[Range<usize>])> {
        self.parts.iter_mut().filter_map(move |LoadedStage { stage, backend, runs, .. }| {
            let own = stage.groups.iter().position(|&known| known == group)?;
            Some((backend, own, &runs[own][..]))
        })
    }
}

impl Backend for Split {
    fn submit(&mut self, step: &Step) -> Result<Ticket> {
        let step = &*self.tickets.begin(step, &self.logits)?;
        let mut own = Step {
            tokens: step.tokens.clone(),
            positions: step.positions.clone(),
            outputs: (0..step.tokens.len() as u32).collect(),
            tentative: step.tentative.clone(),
            ..Step::default()
        };
        let mut hidden = vec![None; step.hidden.len()];
        let mut summaries = Vec::new();
        for index in 0..self.parts.len() {
            let is_last = index + 1 == self.parts.len();
            self.prepare(index, step, &mut own);
            if is_last {
                own.outputs.clone_from(&step.outputs);
                own.wants.clone_from(&step.wants);
                own.samplings.clone_from(&step.samplings);
                own.logit_blocks.clone_from(&step.logit_blocks);
            }
            let read = self.parts[..index].iter_mut().filter(|part| part.last_reader == index);
            self.spare.extend(read.map(|part| std::mem::take(&mut part.result)));
            let LoadedStage { stage, backend, result, .. } = &mut self.parts[index];
            let results = backend.compute(&own)?;
            let asked = hidden.iter_mut().zip(&step.hidden);
            let own_places = asked.filter(|(_, asked)| stage.program.hidden_output(asked.name).is_ok());
            for ((place, _), rows) in own_places.zip(results.hidden) {
                *place = Some(rows);
            }
            if is_last {
                results.logits.clone_into(&mut self.logits);
                summaries = results.summaries;
            } else {
                *result = self.spare.pop().unwrap_or(std::mem::take(result));
                results.logits.clone_into(result);
            }
        }
        let hidden = hidden.into_iter().collect::<Option<_>>().context(|| "the program has no such output")?;
        self.tickets.end(summaries, hidden)
    }

    fn wait(&mut self, ticket: Ticket) -> Result<Results<'_>> {
        Ok(self.tickets.redeem(ticket, &mut self.logits))
    }

    fn rewind(&mut self, lengths: &[(usize, usize)]) -> Result<bool> {
        for part in self.parts.iter_mut().filter(|part| !part.stage.states.is_empty()) {
            if !part.backend.rewind(lengths)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn copy_page(&mut self, group: usize, from: PageId, to: PageId) -> Result<()> {
        self.holders(group).try_for_each(|(backend, own, _)| backend.copy_page(own, from, to))
    }

    fn read_pages(&mut self, group: usize, pages: &[PageId], out: &mut [u8]) -> Result<()> {
        let page_bytes = self.page_bytes[group];
        for (backend, own, runs) in self.holders(group) {
            let mut bytes = vec![0; pages.len() * runs.iter().map(Range::len).sum::<usize>()];
            backend.read_pages(own, pages, &mut bytes)?;
            let mut rest = &bytes[..];
            for page in out.chunks_mut(page_bytes) {
                for run in runs {
                    page[run.clone()].copy_from_slice(rest.split_off(..run.len()).expect("the runs were counted"));
                }
            }
        }
        Ok(())
    }

    fn write_pages(&mut self, group: usize, pages: &[PageId], data: &[u8]) -> Result<()> {
        let page_bytes = self.page_bytes[group];
        self.holders(group).try_for_each(|(backend, own, runs)| {
            let runs = data.chunks(page_bytes).flat_map(|page| runs.iter().map(|run| &page[run.clone()]));
            backend.write_pages(own, pages, &runs.collect::<Vec<_>>().concat())
        })
    }
}
