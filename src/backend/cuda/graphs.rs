//! The graphs of a program's recent shapes of step.

use super::driver::Graph;
use crate::backend::step_layout::StepShape;

/// Graphs take device memory, so beyond this many the one that has gone unused for longest is dropped.
pub const MAX_GRAPHS: usize = 64;

/// A step's shape, and the turn whose buffers it downloads to.
pub type Key = (StepShape, usize);

/// The most recently used comes last.
#[derive(Default)]
pub struct Graphs(Vec<(Key, Graph)>);

impl Graphs {
    /// Counts as a use.
    pub fn get(&mut self, key: Key) -> Option<&Graph> {
        let at = self.0.iter().rposition(|entry| entry.0 == key)?;
        self.0[at..].rotate_left(1);
        self.0.last().map(|entry| &entry.1)
    }

    pub fn insert(&mut self, key: Key, graph: Graph) {
        if self.0.len() == MAX_GRAPHS {
            self.0.remove(0);
        }
        self.0.push((key, graph));
    }
}
